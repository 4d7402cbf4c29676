"""Calls a plug-in's head, and explains the usual mistakes in what it returns."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from detbench.errors import InputError
from detbench.structures import PooledRoIs, SumAndCount

# Names that the log and the prediction files use, besides those of the other heads.
_RESERVED_TERMS = ("loss_objectness", "loss_rpn_box_reg", "loss", "lr", "time", "data", "iteration")
_RESERVED_EXTRAS = ("file", "category_name", "score", "bbox", "segmentation", "masks", "keypoints")


def plugin_terms(
    name: str, head: nn.Module, rois: PooledRoIs, taken: Iterable[str]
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
    extras = head.detect(rois)
    if not isinstance(extras, dict) or any(
        values.shape[:1] != rois.labels.shape for values in extras.values()
    ):
        raise InputError(
            f"The head {name}'s detect() must return a dict of tensors, a row per RoI."
        )
    _check_names(name, extras, [*taken, *_RESERVED_EXTRAS])
    return extras


def _check_names(head_name: str, names: Iterable[str], taken: list[str]) -> None:
    for name in names:
        if name in taken:
            raise InputError(f"The head {head_name} returns {name!r}, which is taken. Rename it.")
