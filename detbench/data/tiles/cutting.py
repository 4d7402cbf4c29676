"""Finds what a training tile shows of each object.

A sliver is a part so thin that nobody could tell what it belongs to. It counts as background.
Detection loses nothing by that: tiles overlap by more, so the next one shows the sliver too.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from detbench.data.tiles.grid import MIN_OVERLAP, Tile
from detbench.data.tiles.spans import Spans

if TYPE_CHECKING:
    from detbench.data.training_set import Example

Boxes = NDArray[np.floating[Any]]  # [G, 4] xyxy, in the image's pixels

# In the direction of a cut, a sliver has less than both of these shares.
_SLIVER_SHARE_OF_OBJECT = 0.25
_SLIVER_SHARE_OF_TILE = MIN_OVERLAP / 2


def clip_boxes(boxes: Boxes, tile: Tile) -> Boxes:
    """Return each box's part within a tile. One that lies outside gets no area."""
    corners = np.array(tile, boxes.dtype)
    return boxes.clip(np.tile(corners[:2], 2), np.tile(corners[2:], 2))


def is_shown(boxes: Boxes, tile: Tile, parts: Boxes | None = None) -> NDArray[np.bool_]:
    """Tell which objects a tile shows more than a sliver of.

    Args:
        parts: the boxes of what is visible, if masks have told that better than clipping does.
    """
    clipped = clip_boxes(boxes, tile)
    if parts is None:
        parts = clipped
    is_cut = (clipped != boxes).reshape(-1, 2, 2).any(axis=1)  # [G, 2] in x and in y
    object_sides = boxes[:, 2:] - boxes[:, :2]
    part_sides = parts[:, 2:] - parts[:, :2]
    min_sides = np.minimum(
        _SLIVER_SHARE_OF_OBJECT * object_sides, _SLIVER_SHARE_OF_TILE * max(tile.size)
    )
    is_sliver = is_cut & (part_sides <= np.maximum(min_sides, 1))
    return ((part_sides > 0) & ~is_sliver).all(axis=1)


def cut_example(
    example: "Example", tile: Tile, mask_of: Callable[[int], dict[str, Any] | None]
) -> "Example":
    """Cut the objects at a tile's borders, and move them into its pixels.

    Args:
        example: the tile's pixels, with whole objects in the image's coordinates.
        mask_of: gives an object's RLE, if it has one. A cut mask is drawn anew from that, since a
            large object's bitmap is too coarse to be cut.
    """
    parts = clip_boxes(example.boxes, tile)
    masks = example.masks.copy()
    windows = example.mask_windows.copy()
    for slot in np.flatnonzero((parts != example.boxes).any(axis=1)).tolist():
        encoded = mask_of(slot)
        whole = Spans.from_rle(encoded) if encoded else None
        if whole is None or whole.area() == 0:
            continue
        visible = whole.within(tile)
        extent = visible.extent()
        # A slanted or bent object may fill little of its clipped box, or none of it.
        parts[slot, :2] = np.maximum(parts[slot, :2], extent[:2])
        parts[slot, 2:] = np.minimum(parts[slot, 2:], extent[2:])
        if masks.size and visible.area() > 0:
            masks[slot] = visible.bitmap(side=masks.shape[-1])
            windows[slot] = extent

    origin = np.array([tile.left, tile.top] * 2, np.float32)
    windows[windows.any(axis=1)] -= origin  # Zeros stand for no mask.
    kept = is_shown(example.boxes, tile, parts)
    return example._replace(
        boxes=(parts - origin)[kept].astype(np.float32),
        labels=example.labels[kept],
        masks=masks[kept],
        mask_windows=windows[kept],
        keypoints=_cut_keypoints(example.keypoints[kept], tile),
        fields=example.fields[kept],
    )


def _cut_keypoints(keypoints: NDArray[np.float32], tile: Tile) -> NDArray[np.float32]:
    """Move [G, K, 3] keypoints into a tile's pixels. Those outside it become unlabelled."""
    moved = keypoints - np.array([tile.left, tile.top, 0], np.float32)
    height, width = tile.size
    is_inside = ((moved[..., :2] >= 0) & (moved[..., :2] <= (width, height))).all(axis=-1)
    moved[~is_inside | (moved[..., 2] <= 0)] = 0
    return moved
