"""COCO's run-length masks, handled as runs wherever a full-size mask can be avoided.

Runs go down the columns, and alternate between background and foreground, background first.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from detbench.data.limits import size_problem

Runs = NDArray[np.int64]


def parse_runs(rle: dict[str, Any]) -> tuple[Runs, tuple[int, int]]:
    """Return the runs and the (height, width) of either form of RLE, or raise ValueError."""
    try:
        height, width = (int(float(side)) for side in rle["size"])
        counts = rle["counts"]
        if isinstance(counts, str | bytes):
            runs = _decompress(counts.encode() if isinstance(counts, str) else counts)
        else:
            runs = np.nan_to_num(np.array(counts, np.float64), nan=-1).clip(-1, 2**40).astype(int)
    except (KeyError, TypeError, ValueError, IndexError, OverflowError):
        raise ValueError("is not a readable RLE") from None
    if min(height, width) < 1 or size_problem((height, width)):
        raise ValueError("has an impossible size")
    if runs.ndim != 1 or (runs < 0).any() or runs.sum() != height * width:
        raise ValueError("has runs that do not add up to its size")
    return runs, (height, width)


def _decompress(text: bytes) -> Runs:
    """Each character holds five bits of a signed number, and one that says more follow."""
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 32 == 0) + 1
    starts = np.concatenate([[0], ends[:-1]])
    places = np.arange(len(codes)) - np.repeat(starts, ends - starts)
    runs = np.add.reduceat((codes & 31) << (5 * places), starts)
    runs -= (codes[ends - 1] >> 4 & 1) << (5 * (ends - starts))
    # From the fourth on, each is stored as its difference from the run two before.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def compress(runs: Runs, size: tuple[int, int]) -> dict[str, Any]:
    """Return the compressed RLE, ready for JSON."""
    rle: Any = {"size": list(size), "counts": runs.tolist()}
    packed: Any = coco_mask.frPyObjects(rle, *size)
    return {"size": list(size), "counts": packed["counts"].decode()}


def rasterise(polygons: list[list[float]], size: tuple[int, int]) -> dict[str, Any]:
    """Return the compressed RLE of the polygons' union."""
    merged: Any = coco_mask.merge(coco_mask.frPyObjects(polygons, *size))
    return {"size": list(size), "counts": merged["counts"].decode()}


def compress_edges(owner: Runs, edges: Runs, sizes: Runs) -> list[dict[str, Any]]:
    """Return the compressed RLEs of masks, each of which starts blank and flips at its edges.

    Args:
        owner: [E] the mask of each edge, in ascending order.
        edges: [E] pixels, counted down the columns, and ascending within a mask.
        sizes: [masks, 2] height and width.
    """
    # Laid end to end, each with a pixel to spare, the masks' edges are one ascending list.
    areas = sizes.prod(1)
    origins = np.cumsum(areas + 1) - (areas + 1)
    places = (origins[owner] + edges)[edges < areas[owner]]
    # Two edges at one pixel cancel, as where a run goes from a column's foot to the next's head.
    firsts = np.flatnonzero(np.diff(places, prepend=-1))
    places = places[firsts[np.diff(firsts, append=len(places)) % 2 == 1]]

    edges_before = places.searchsorted(origins + areas)
    run_ends = np.insert(places, edges_before, origins + areas)
    runs = np.diff(run_ends, prepend=-1)
    first_runs = np.concatenate([[0], edges_before[:-1]]) + np.arange(len(sizes))
    runs[first_runs] -= 1  # the spare pixel
    texts = _compress_all(runs, first_runs)
    return [{"size": x, "counts": text} for x, text in zip(sizes.tolist(), texts, strict=True)]


def _compress_all(runs: Runs, first_runs: Runs) -> list[str]:
    """Undo `_decompress` for many masks at once, which is several times faster than one by one."""
    numbers = runs.copy()
    numbers[2:] -= runs[:-2]
    unchanged = (first_runs[:, None] + np.arange(3)).clip(max=len(runs) - 1)
    numbers[unchanged] = runs[unchanged]
    bits = np.frexp(np.where(numbers < 0, ~numbers, numbers))[1] + 1  # with the sign
    lengths = (bits + 4) // 5
    ends = lengths.cumsum()
    starts = ends - lengths
    places = np.arange(ends[-1]) - np.repeat(starts, lengths)
    codes = np.repeat(numbers, lengths) >> (5 * places) & 31 | 32
    codes[ends - 1] -= 32
    text = (codes + 48).astype(np.uint8).tobytes().decode()
    bounds = [*starts[first_runs].tolist(), len(text)]
    return [text[start:end] for start, end in pairwise(bounds)]


def decode(rle: dict[str, Any]) -> NDArray[np.bool_]:
    runs, size = parse_runs(rle)
    return (np.arange(len(runs)) % 2 == 1).repeat(runs).reshape(size[::-1]).T


def extent(runs: Runs, height: int) -> NDArray[np.float64]:
    """Return the foreground's xyxy bounds, which are empty if it is."""
    edges, filled = runs.cumsum(), runs[1::2] > 0
    if not filled.any():
        return np.zeros(4)
    first_column, first_row = np.divmod(edges[:-1:2][filled], height)
    last_column, last_row = np.divmod(edges[1::2][filled] - 1, height)
    wraps = (first_column != last_column).any()
    top, bottom = (0, height) if wraps else (first_row.min(), last_row.max() + 1)
    return np.array([first_column[0], top, last_column[-1] + 1, bottom], np.float64)


def sample(runs: Runs, height: int, rows: Runs, columns: Runs) -> NDArray[np.bool_]:
    """Return the mask's values on a grid of pixels."""
    return runs.cumsum().searchsorted(columns * height + rows[:, None], side="right") % 2 == 1
