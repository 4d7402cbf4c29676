"""Checks the fast mode of inference against the plain mode, before anything relies on it."""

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

_IMAGE_SIDE = 256  # of the trial image
_NOISE_SIDE = 32  # of the noise that is enlarged to make it
_SCORES_COMPARED = 5
# In bf16, the two modes round their pooled features differently.
_SCORE_RTOL = 0.25
_SCORE_ATOL = 1e-4
_MAX_DIFFERING_PIXELS = 2  # in a pasted mask


def try_fast_mode(plain: InferencePipeline) -> InferencePipeline:
    """Return the pipeline in the fast mode. If a check fails, warn and return it unchanged."""
    fast = replace(plain, mode=FAST)
    try:
        check_kernels(plain.model.device, training=False)
        _check_pasting(plain.model.device)
        _check_detections(fast, plain)
    except Exception as error:  # Compilers, drivers and kernels fail in many ways.
        log.warning(f"Detecting on the plain path, since the fast one fails: {first_line(error)}")
        return plain
    return fast


def _check_detections(fast: InferencePipeline, plain: InferencePipeline) -> None:
    """Compare the two modes' best scores on an image of noise.

    A trained model finds nothing in noise, so the score threshold is lifted for the check.
    """
    noise = np.random.default_rng(0).integers(0, 256, (_NOISE_SIDE, _NOISE_SIDE, 3), np.uint8)
    resizer = Resizer(
        short_side=_IMAGE_SIDE,
        max_side=_IMAGE_SIDE,
        size_divisibility=plain.resizer.size_divisibility,
    )
    batch = resizer([noise])
    model = plain.model
    postprocessor = model.postprocessor
    model.postprocessor = replace(postprocessor, min_score=0)
    try:
        (fast_instances,) = fast(batch)
        (plain_instances,) = plain(batch)
    finally:
        model.postprocessor = postprocessor
    fast_scores = [instance.score for instance in fast_instances[:_SCORES_COMPARED]]
    plain_scores = [instance.score for instance in plain_instances[:_SCORES_COMPARED]]
    agree = len(fast_scores) == len(plain_scores) and np.allclose(
        fast_scores, plain_scores, rtol=_SCORE_RTOL, atol=_SCORE_ATOL
    )
    if not agree:
        raise Mismatch(f"its best scores are {fast_scores}, but {plain_scores} on the plain path")


def _check_pasting(device: torch.device) -> None:
    """Compare random masks that are pasted on the device with the same masks on the CPU."""
    generator = torch.Generator().manual_seed(0)
    masks = torch.rand(4, 14, 14, generator=generator)
    corners_and_sides = torch.rand(4, 2, 2, generator=generator) * 30
    boxes = corners_and_sides.cumsum(1).flatten(1)
    image_sizes = torch.full((4, 2), 64)
    geometry = GEOMETRIES["aligned"]
    device_rles = encode_masks(masks.to(device), boxes, image_sizes, geometry, threshold=0.5)
    cpu_rles = encode_masks(masks, boxes, image_sizes, geometry, threshold=0.5)
    for device_rle, cpu_rle in zip(device_rles, cpu_rles, strict=True):
        differing_pixels = (rle.decode(device_rle) != rle.decode(cpu_rle)).sum()
        if differing_pixels > _MAX_DIFFERING_PIXELS:
            raise Mismatch("masks are pasted otherwise than on the CPU")
