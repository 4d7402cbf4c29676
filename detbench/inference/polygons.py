"""Outlines a mask with polygons that have few enough points for a person to edit.

Points are x and y. Whole numbers lie on the corners of pixels, as in COCO.
"""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from detbench.data import rle

Polygon = NDArray[np.float64]  # [P, 2]

_MIN_IOU = 0.97  # with the mask, down to which its outline is simplified
_TOLERANCES = (16, 8, 4, 3, 2, 1.4, 1, 0.75, 0.5, 0)  # in pixels, tried in turn
_MIN_AREA_SHARE = 0.005  # Smaller specks and holes are left out.
_MAX_TRACED_SIDE = 512  # A larger mask is traced on a coarser grid.


def outline(segmentation: dict[str, Any]) -> list[Polygon]:
    """Return a polygon for each part of an RLE, largest first. A hole is joined by a thin cut."""
    runs, (height, width) = rle.parse_runs(segmentation)
    left, top, right, bottom = rle.extent(runs, height).astype(int)
    if right == left:
        return []
    step = math.ceil(max(right - left, bottom - top) / _MAX_TRACED_SIDE)
    rows = np.arange(top + step // 2, bottom, step)
    columns = np.arange(left + step // 2, right, step)
    patch = rle.sample(runs, height, rows, columns)
    if not patch.any():
        return []

    parts = _trace(patch)
    for tolerance in _TOLERANCES:
        polygons = [joined(rings) for part in parts if (rings := _simplified(part, tolerance))]
        if polygons and _iou(polygons, patch) >= _MIN_IOU:
            break
    placed = (np.round(polygon * step + (left, top), 1) for polygon in polygons)
    return [polygon.clip(0, (width, height)) for polygon in placed]


def joined(polygons: list[Polygon]) -> Polygon:
    """Make one polygon of several, with a path of no width to each from the nearest point."""
    whole, *others = polygons
    for other in others:
        distances = np.linalg.norm(whole[:, None] - other, axis=2)
        start, end = np.unravel_index(distances.argmin(), distances.shape)
        whole = np.concatenate([whole[: start + 1], other[end:], other[: end + 1], whole[start:]])
    return whole


def _trace(patch: NDArray[np.bool_]) -> list[list[NDArray[np.int32]]]:
    """Return each part's exact outline, followed by those of its holes."""
    # OpenCV traces the centres of pixels. At twice the size, each of those is next to one corner.
    doubled = patch.repeat(2, axis=0).repeat(2, axis=1).astype(np.uint8)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings = [((contour[:, 0] + 1) // 2).astype(np.int32) for contour in contours]
    areas = np.array([cv2.contourArea(ring) for ring in rings])
    kept = [i for i in np.argsort(-areas) if areas[i] >= _MIN_AREA_SHARE * areas.max()]
    parents = hierarchy[0, :, 3]
    return [
        [rings[part], *(rings[hole] for hole in kept if parents[hole] == part)]
        for part in kept
        if parents[part] < 0
    ]


def _simplified(part: list[NDArray[np.int32]], tolerance: float) -> list[Polygon]:
    """Leave out what shrinks to a line: a hole, or else the whole part."""
    outer, *holes = (_with_fewer_points(ring, tolerance) for ring in part)
    if len(outer) < 3:
        return []
    return [ring for ring in (outer, *holes) if len(ring) >= 3]


def _with_fewer_points(ring: NDArray[np.int32], tolerance: float) -> Polygon:
    """Chords cut off the curves that they span. So move them outwards, until the area is back."""
    corners = cv2.approxPolyDP(ring, tolerance, closed=True)[:, 0]
    points = corners.astype(np.float64)
    spans = np.roll(points, -1, axis=0) - np.roll(points, 1, axis=0)
    area_gradient = np.stack([spans[:, 1], -spans[:, 0]], axis=1) / 2
    if not area_gradient.any():
        return points
    lost = cv2.contourArea(ring, oriented=True) - cv2.contourArea(corners, oriented=True)
    return np.round(points + area_gradient * lost / np.square(area_gradient).sum(), 1)


def _iou(polygons: list[Polygon], patch: NDArray[np.bool_]) -> float:
    height, width = patch.shape
    flat = [polygon.ravel().tolist() for polygon in polygons]
    filled = rle.decode(rle.rasterise(flat, (height, width)))
    return float((filled & patch).sum() / (filled | patch).sum())
