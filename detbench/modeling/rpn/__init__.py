"""The region proposal network, and RetinaNet, which takes its place."""
