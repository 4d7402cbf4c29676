"""Draws the places of training tiles, from the labels alone."""

import numpy as np
from numpy.typing import NDArray

from detbench.data.images.resize import Size
from detbench.data.tiles.cutting import Boxes, clip_boxes, is_shown
from detbench.data.tiles.grid import Tile

# Of the tiles that show no object, this share is moved onto one. Where objects are sparse, nearly
# all batches would be empty otherwise.
_SHARE_MOVED = 0.5
_MAX_SHIFT = 0.4  # of such a tile from its object, in sides. It still holds the object's centre.
_CELLS_PER_TILE_SIDE = 8  # of the grid on which `max_objects_in_a_tile` counts


def tiles_per_epoch(sizes: NDArray[np.int64], tile_size: int) -> NDArray[np.int64]:
    """Return, for images of [N, 2] sizes, how many of its own tiles make up each one's area."""
    return np.maximum(sizes / tile_size, 1).prod(axis=1).round().astype(np.int64)


def draw_tile(
    size: Size, tile_size: int, objects: Boxes, crowds: Boxes, rng: np.random.Generator
) -> Tile:
    """Place a tile at random in an image.

    Its centre is drawn, not its corner, which would hardly ever show the image's own borders.
    A tile with a crowd and no object is always moved, as such an image is left out of training.
    """
    height, width = size
    tile = _tile_around(rng.random(2) * (width, height), size, tile_size)
    if not len(objects) or is_shown(objects, tile).any():
        return tile
    if not _touches_any(crowds, tile) and rng.random() >= _SHARE_MOVED:
        return tile
    box = objects[rng.integers(len(objects))]
    centre = (box[:2] + box[2:]) / 2 + rng.uniform(-_MAX_SHIFT, _MAX_SHIFT, 2) * tile_size
    return _tile_around(centre, size, tile_size)


def _touches_any(boxes: Boxes, tile: Tile) -> bool:
    parts = clip_boxes(boxes, tile)
    return bool((parts[:, 2:] > parts[:, :2]).all(axis=1).any())


def _tile_around(centre: NDArray[np.float64], size: Size, tile_size: int) -> Tile:
    """Return the tile within the image that is nearest to being centred on an x and y."""
    image_sides = np.array(size[::-1])
    sides = np.minimum(image_sides, tile_size)
    corner = (centre - sides / 2).round().astype(np.int64).clip(0, image_sides - sides)
    return Tile(*corner.tolist(), *(corner + sides).tolist())


def max_objects_in_a_tile(objects: Boxes, tile_size: int) -> int:
    """Return a bound on the objects that a tile shows, wherever it lies.

    A tile touches a box if its far corner lies in that box, lengthened by the tile's side. So this
    counts the lengthened boxes that cover each cell of a coarse grid.
    """
    if not len(objects):
        return 0
    cell_side = tile_size / _CELLS_PER_TILE_SIDE
    left, top, right, bottom = (objects // cell_side).astype(np.int64).T
    right = right + _CELLS_PER_TILE_SIDE + 1
    bottom = bottom + _CELLS_PER_TILE_SIDE + 1
    changes = np.zeros((bottom.max() + 1, right.max() + 1), np.int32)
    np.add.at(changes, (top, left), 1)
    np.add.at(changes, (top, right), -1)
    np.add.at(changes, (bottom, left), -1)
    np.add.at(changes, (bottom, right), 1)
    return int(changes.cumsum(axis=0).cumsum(axis=1).max())
