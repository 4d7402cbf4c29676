"""Tries detection's kernels and mask pasting on a GPU, once, before anything relies on them."""

from functools import cache

import torch

from detbench.console import log
from detbench.data import rle
from detbench.errors import Mismatch, first_line
from detbench.inference.masks import encode_masks
from detbench.ops.geometry import GEOMETRIES
from detbench.ops.kernels.check import check_kernels


@cache
def kernels_detect_soundly(device: torch.device) -> bool:
    try:
        check_kernels(device, training=False)
        _check_pasting(device)
    except Exception as error:  # Compilers, drivers and kernels fail in many ways.
        log.warning(f"Detecting in the plain way, since the fast one fails: {first_line(error)}")
        return False
    return True


def _check_pasting(device: torch.device) -> None:
    random = torch.Generator().manual_seed(0)
    masks = torch.rand(4, 14, 14, generator=random)
    boxes = (torch.rand(4, 2, 2, generator=random) * 30).cumsum(1).flatten(1)
    places = boxes, torch.full((4, 2), 64), GEOMETRIES["aligned"]
    found = encode_masks(masks.to(device), *places, 0.5)
    expected = encode_masks(masks, *places, 0.5)
    for ours, theirs in zip(found, expected, strict=True):
        if (rle.decode(ours) != rle.decode(theirs)).sum() > 2:
            raise Mismatch("masks are pasted otherwise than on the CPU")
