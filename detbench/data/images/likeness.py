"""Recognises a picture again after it was resized, compressed, brightened or mirrored."""

import cv2
import numpy as np
from numpy.typing import NDArray

from detbench.data.images.resize import Pixels

Signatures = NDArray[np.float32]  # [N, _SIDE, _SIDE]

_SIDE = 24
_LAYOUT_SIGMA = 2.0  # in cells
_MIN_CORRELATION = 0.9
_ROWS_AT_ONCE = 256


def signature(pixels: Pixels) -> NDArray[np.float32]:
    """Return a small grey copy of unit length, without the layout that unrelated scenes share.

    That is the broad shading, such as a bright sky above a dark street.
    """
    small = cv2.resize(pixels, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    grey = small.mean(axis=2, dtype=np.float32)
    detail = grey - cv2.GaussianBlur(grey, (0, 0), _LAYOUT_SIGMA)
    return detail / max(float(np.linalg.norm(detail)), 1)  # A blank picture resembles none.


def find_likenesses(pictures: Signatures, among: Signatures) -> list[int | None]:
    """Return for each picture the index of one that is nearly the same, if there is any."""
    known = among.reshape(len(among), -1).T
    found: list[int | None] = []
    for start in range(0, len(pictures), _ROWS_AT_ONCE):
        chunk = pictures[start : start + _ROWS_AT_ONCE]
        best = np.full((len(chunk), len(among)), -1, np.float32)
        for mirrored in (chunk, chunk[:, ::-1], chunk[:, :, ::-1], chunk[:, ::-1, ::-1]):
            np.maximum(best, mirrored.reshape(len(chunk), -1) @ known, out=best)
        found += [int(row.argmax()) if row.max() >= _MIN_CORRELATION else None for row in best]
    return found
