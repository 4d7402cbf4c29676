"""A detection in one tile, and how well two of them agree on what both their tiles show."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from detbench.data.images.resize import Size
from detbench.data.tiles.cutting import Boxes, clip_boxes
from detbench.data.tiles.grid import Tile
from detbench.data.tiles.spans import Spans
from detbench.inference.pipeline import Instance

# A box that ends within this share of a tile's side from its border is taken to be cut there.
_BORDER_MARGIN = 0.03


@dataclass(frozen=True, eq=False)
class Piece:
    """An object, or the part of one, that was found in a tile."""

    instance: Instance  # in the tile's pixels
    tile: Tile
    box: NDArray[np.float64]  # xyxy, in the image's pixels
    is_cut: NDArray[np.bool_]  # [4] whether the object may go on beyond each side of that box

    @staticmethod
    def of(instance: Instance, tile: Tile, image_size: Size) -> "Piece":
        x, y, width, height = instance.bbox
        box = np.add([x, y, x + width, y + height], [tile.left, tile.top] * 2)
        is_at_border = np.abs(box - tile) <= _BORDER_MARGIN * max(tile.size)
        image_goes_on = np.not_equal(tile, (0, 0, image_size[1], image_size[0]))
        return Piece(instance, tile, box, is_at_border & image_goes_on)

    @property
    def score(self) -> float:
        return self.instance.score

    def mask(self) -> Spans:
        """Return the mask in the image's pixels. It is not kept, since its RLE is far smaller."""
        assert self.instance.segmentation is not None
        return Spans.from_rle(self.instance.segmentation).moved(self.tile.left, self.tile.top)

    def extras(self) -> dict[str, Any]:
        """Return the other heads' outputs, with any keypoints in the image's pixels."""
        extras = dict(self.instance.extras)
        if "keypoints" in extras:
            keypoints = np.reshape(extras["keypoints"], (-1, 3))
            moved = np.add(keypoints, [self.tile.left, self.tile.top, 0])
            extras["keypoints"] = moved.ravel().tolist()
        return extras


def agreements(first: list[Piece], second: list[Piece]) -> Iterator[tuple[float, Piece, Piece]]:
    """Yield the pairs from two tiles that overlap and have one class, each with its IoU.

    Only the region that both tiles show is compared, so the parts of one object agree however much
    of it lies outside. The IoU is that of the masks, if there are any.
    """
    if not first or not second:
        return
    corners = np.array([first[0].tile, second[0].tile])
    shared = Tile(*corners[:, :2].max(axis=0).tolist(), *corners[:, 2:].min(axis=0).tolist())
    ious = box_ious(*(clip_boxes(boxes_of(pieces), shared) for pieces in (first, second)))
    labels = [[piece.instance.label for piece in pieces] for pieces in (first, second)]
    rows, columns = np.nonzero((ious > 0) & np.equal.outer(*labels))
    pairs = [(first[row], second[column]) for row, column in zip(rows, columns, strict=True)]
    masks = {}
    if first[0].instance.segmentation is not None:
        involved = {piece for pair in pairs for piece in pair}
        masks = {piece: piece.mask().within(shared) for piece in involved}
    for (a, b), box_iou in zip(pairs, ious[rows, columns].tolist(), strict=True):
        iou = _mask_iou(masks[a], masks[b]) if masks else None
        yield box_iou if iou is None else iou, a, b


def _mask_iou(a: Spans, b: Spans) -> float | None:
    """Return the IoU, or None if both masks are blank."""
    union = Spans.union([a, b]).area()
    return (a.area() + b.area() - union) / union if union else None


def boxes_of(pieces: list[Piece]) -> NDArray[np.float64]:
    return np.array([piece.box for piece in pieces])


def box_ious(first: Boxes, second: Boxes) -> NDArray[np.float64]:
    """Return the IoU of each pair of xyxy boxes. It is 0 if either has no area."""
    xywh = [np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]) for boxes in (first, second)]
    return np.asarray(coco_mask.iou(xywh[0], xywh[1], [0] * len(second)))
