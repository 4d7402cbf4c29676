"""Recognises a picture again after it was resized, compressed, brightened, mirrored or trimmed.

Coarse outlines of all pictures are compared at once. Only the few best matches are then aligned.
"""

from collections.abc import Iterator

import cv2
import numpy as np
from numpy.typing import NDArray

from detbench.data.images.resize import Pixels

Thumbnail = NDArray[np.uint8]  # [_SIDE, _SIDE], grey

_SIDE = 64
_OUTLINE_SIDE = 24
_OUTLINE_SIGMA = 2
_MIRRORS = (np.s_[:, :], np.s_[::-1, :], np.s_[:, ::-1], np.s_[::-1, ::-1])
_PICTURES_AT_ONCE = 64
_MATCHES_ALIGNED = 5
# Each stage of aligning has the sigma of the shading that it removes, and a blur's width.
_ALIGNING_STAGES = ((8, 9), (3, 3))
_STOP_ALIGNING = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 50, 1e-3)
_CORNERS = _SIDE * np.array([(0, 0), (0, 1), (1, 0), (1, 1)])
_MAX_SHIFT = _SIDE / 4  # of a corner. Beyond it, a small patch may match by chance.
_MIN_CORRELATION = 0.9


def thumbnail(pixels: Pixels) -> Thumbnail:
    small = cv2.resize(pixels, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    return small.mean(axis=2).round().astype(np.uint8)


def find_likenesses(pictures: list[Thumbnail], among: list[Thumbnail]) -> Iterator[int | None]:
    """Yield for each picture the index of one that is nearly the same, if there is any."""
    known = np.stack([_outline(picture) for picture in among])
    for start in range(0, len(pictures), _PICTURES_AT_ONCE):
        chunk = pictures[start : start + _PICTURES_AT_ONCE]
        outlines = np.stack([_outline(picture[mirror]) for picture in chunk for mirror in _MIRRORS])
        similarities = (outlines @ known.T).reshape(len(chunk), len(_MIRRORS), len(among))
        for picture, similarity in zip(chunk, similarities, strict=True):
            yield _first_that_aligns(picture, among, similarity)


def _outline(picture: Thumbnail) -> NDArray[np.float32]:
    """Return a coarser copy, as a vector of unit length."""
    small = cv2.resize(picture, (_OUTLINE_SIDE, _OUTLINE_SIDE), interpolation=cv2.INTER_AREA)
    detail = _without_shading(np.asarray(small), _OUTLINE_SIGMA).ravel()
    return detail / max(float(np.linalg.norm(detail)), 1)


def _without_shading(picture: Thumbnail, sigma: float) -> NDArray[np.float32]:
    """Remove what unrelated scenes share, such as a bright sky above a dark street."""
    grey = picture.astype(np.float32)
    return np.asarray(grey - cv2.GaussianBlur(grey, (0, 0), sigma))


def _first_that_aligns(
    picture: Thumbnail, among: list[Thumbnail], similarity: NDArray[np.float32]
) -> int | None:
    """Try the best matches by `similarity`, which has a row for each mirror image."""
    best_mirrors = similarity.argmax(axis=0)
    for index in np.argsort(-similarity.max(axis=0))[:_MATCHES_ALIGNED].tolist():
        if _aligns(picture[_MIRRORS[best_mirrors[index]]], among[index]):
            return int(index)
    return None


def _aligns(first: Thumbnail, second: Thumbnail) -> bool:
    """Tell whether a slight affine warp turns one picture into the other."""
    warp: cv2.typing.MatLike = np.eye(2, 3, dtype=np.float32)
    for sigma, blur in _ALIGNING_STAGES:
        target = _without_shading(first, sigma)
        source = _without_shading(second, sigma)
        try:
            correlation, warp = cv2.findTransformECC(
                target, source, warp, cv2.MOTION_AFFINE, _STOP_ALIGNING, np.ones_like(second), blur
            )
        except cv2.error:  # It did not converge, or a picture is blank.
            return False
    shifts = _CORNERS @ warp[:, :2].T + warp[:, 2] - _CORNERS
    return correlation >= _MIN_CORRELATION and bool(np.abs(shifts).max() <= _MAX_SHIFT)
