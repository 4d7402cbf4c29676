"""From images to detections in the coordinates of those images."""
