"""Notices an image that prediction shrinks far more than training shrank its own."""

from detbench.data.images.resize import Size
from detbench.inference.pipeline import Resizer

_MIN_SHARE_OF_EXPECTED_SCALE = 0.5
_ASSUMED_SCALE = 0.5  # for a model that does not store its own
_TILE_MULTIPLE = 32


def shrinking_advice(size: Size, resizer: Resizer, expected_scale: float) -> str | None:
    """Return the end of a sentence about such an image, or None for any other.

    Args:
        expected_scale: the factor by which training resized its images, or 0 if unknown.
    """
    height, width = size
    scale = max(resizer.size(size)) / max(size)
    usual_scale = expected_scale or _ASSUMED_SCALE
    # Training may have enlarged its images, but one that is not shrunk loses nothing.
    if scale >= min(_MIN_SHARE_OF_EXPECTED_SCALE * usual_scale, 1):
        return None
    if expected_scale:
        resized_side = min(resizer.short_side, resizer.max_side)
        tile_size = _TILE_MULTIPLE * max(1, round(resized_side / expected_scale / _TILE_MULTIPLE))
        comparison = f"but training resized its images to {expected_scale:.0%}"
        remedy = f"TEST.TILE_SIZE {tile_size}"
    else:
        comparison = "which may be far more than in training"
        remedy = "TEST.TILE_SIZE to the short side of the training images"
    return (
        f"is {width}x{height}, and is shrunk to {scale:.0%}, {comparison}. Objects that become too "
        f"small are missed. To predict in tiles at training's scale, set {remedy}."
    )
