"""Operations on boxes and masks. Coordinates are fp32 under any autocast."""
