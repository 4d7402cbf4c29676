"""Tries the fast way of detecting on a GPU, before anything relies on it."""

from dataclasses import replace

import numpy as np
import torch

from detbench.console import log
from detbench.data import rle
from detbench.errors import Mismatch, first_line
from detbench.inference.masks import encode_masks
from detbench.inference.pipeline import InferencePipeline, Resizer
from detbench.ops.geometry import GEOMETRIES
from detbench.ops.kernels.check import check_kernels
from detbench.ops.modes import FAST

_SIDE = 256  # of the trial image
_SCORES_COMPARED = 5


def fast_if_sound(plain: InferencePipeline) -> InferencePipeline:
    """Return a detector's fast form or, with a warning if that fails, the detector itself."""
    fast = replace(plain, mode=FAST)
    try:
        check_kernels(plain.model.device, training=False)
        _check_pasting(plain.model.device)
        _check_detections(fast, plain)
    except Exception as error:  # Compilers, drivers and kernels fail in many ways.
        log.warning(f"Detecting in the plain way, since the fast one fails: {first_line(error)}")
        return plain
    return fast


def _check_detections(fast: InferencePipeline, plain: InferencePipeline) -> None:
    """A trained model finds nothing in noise, so its faintest detections are compared."""
    noise = np.random.default_rng(0).integers(0, 256, (_SIDE // 8, _SIDE // 8, 3), np.uint8)
    batch = Resizer(_SIDE, _SIDE, plain.resizer.multiple)([noise])
    model = plain.model
    keep = model.postprocessor
    model.postprocessor = replace(keep, min_score=0)
    try:
        (found,) = fast(batch)
        (expected,) = plain(batch)
    finally:
        model.postprocessor = keep
    ours = [x.score for x in found[:_SCORES_COMPARED]]
    theirs = [x.score for x in expected[:_SCORES_COMPARED]]
    # In bf16, the two ways round their pooled features differently.
    if len(ours) != len(theirs) or not np.allclose(ours, theirs, rtol=0.25, atol=1e-4):
        raise Mismatch(f"its best scores are {ours}, but {theirs} in the plain way")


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
