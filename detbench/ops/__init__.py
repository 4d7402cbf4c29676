"""Operations on boxes, masks and feature maps. Coordinates are fp32 under any autocast."""
