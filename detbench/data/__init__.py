"""From COCO files and images to padded batches."""
