"""Calls a plug-in's head, and explains the usual mistakes in what it returns."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from detbench.errors import InputError
from detbench.modeling.roi_heads.mask_rois import LabelledMaskRoIs, MaskRoIs
from detbench.structures import Detections, PooledRoIs, SumAndCount

# Names that the log and the prediction files use, besides those of the other heads.
_RESERVED_TERMS = ("loss_objectness", "loss_rpn_box_reg", "loss", "lr", "time", "data", "iteration")
_RESERVED_EXTRAS = ("file", "category_name", "score", "bbox", "segmentation", "masks", "keypoints")


def plugin_terms(
    name: str, head: nn.Module, rois: PooledRoIs | LabelledMaskRoIs, taken: Iterable[str]
) -> dict[str, SumAndCount]:
    """Run a head in training, and return its loss terms. Their names must not be `taken`."""
    try:
        terms = head(rois)
    except KeyError as error:
        raise InputError(
            f"The head {name} fails on the key {error}. If that is a field of the annotations, "
            "add it to DATASETS.OBJECT_FIELDS."
        ) from error
    if not isinstance(terms, dict) or not all(isinstance(term, tuple) for term in terms.values()):
        raise InputError(f'The head {name} must return {{"loss_mine": (sum, count)}}, not a mean.')
    _check_names(name, terms, [*taken, *_RESERVED_TERMS])
    return {key: _as_sum_and_count(total, count) for key, (total, count) in terms.items()}


def _as_sum_and_count(total: Tensor, count: Tensor | float) -> SumAndCount:
    if isinstance(count, Tensor):
        return SumAndCount(total, count)
    # A number is filled in on the device, since a CUDA graph cannot hold a copy from the host.
    return SumAndCount(total, total.new_full((), count, dtype=torch.float32))


def plugin_extras(
    name: str, head: Any, rois: PooledRoIs, taken: Iterable[str]
) -> dict[str, Tensor]:
    """Run a head on detections, and return its outputs. Their names must not be `taken`."""
    extras = _detect(name, head, rois)
    _check_names(name, extras, [*taken, *_RESERVED_EXTRAS])
    return extras


def with_plugin_masks(detections: Detections, head: Any, rois: MaskRoIs) -> Detections:
    """Add the masks of a head from `MASK_HEADS`. It may also correct boxes, and lower scores."""
    found = _detect("mask", head, rois)
    masks = found.get("masks")
    is_square = masks is not None and masks.dim() == 3 and masks.shape[1] == masks.shape[2]
    if not is_square or not found.keys() <= {"masks", "boxes", "quality"}:
        raise InputError(
            "The mask head's detect() must return [R, M, M] probabilities as `masks`, and may "
            "add only `boxes` and `quality`."
        )
    scores = detections.scores
    if "quality" in found:
        scores = scores * found["quality"].clamp(0, 1)
    boxes = found.get("boxes", detections.boxes)
    return detections._replace(boxes=boxes, scores=scores, extras={"masks": found["masks"]})


def _detect(name: str, head: Any, rois: PooledRoIs | MaskRoIs) -> dict[str, Tensor]:
    outputs = head.detect(rois)
    if not isinstance(outputs, dict) or any(
        values.shape[:1] != rois.labels.shape for values in outputs.values()
    ):
        raise InputError(
            f"The head {name}'s detect() must return a dict of tensors, a row per RoI."
        )
    return outputs


def _check_names(head_name: str, names: Iterable[str], taken: list[str]) -> None:
    for name in names:
        if name in taken:
            raise InputError(f"The head {head_name} returns {name!r}, which is taken. Rename it.")
