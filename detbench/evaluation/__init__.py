"""COCO scoring, and the loop that produces results to score."""
