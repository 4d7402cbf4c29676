"""Calls a plug-in's head, and explains the usual mistakes in what it returns."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from detbench.errors import InputError
from detbench.structures import PooledRoIs, SumAndCount

_TERMS = ("loss_objectness", "loss_rpn_box_reg", "loss", "lr", "time", "data", "iteration")
_FIELDS = ("file", "category_name", "score", "bbox", "segmentation", "masks", "keypoints")


def plugin_terms(
    name: str, head: Any, rois: PooledRoIs, taken: Iterable[str]
) -> dict[str, SumAndCount]:
    try:
        terms = head(rois)
    except KeyError as error:
        raise InputError(
            f"The head {name} fails on the key {error}. If that is a field of the annotations, "
            "add it to DATASETS.OBJECT_FIELDS."
        ) from error
    if not isinstance(terms, dict) or not all(isinstance(x, tuple) for x in terms.values()):
        raise InputError(f'The head {name} must return {{"loss_mine": (sum, count)}}, not a mean.')
    _check_names(name, terms, [*taken, *_TERMS])
    # A number is filled in on the device, since a CUDA graph cannot hold a copy from the host.
    return {
        key: SumAndCount(
            total,
            count if isinstance(count, Tensor) else total.new_full((), count, dtype=torch.float32),
        )
        for key, (total, count) in terms.items()
    }


def plugin_extras(
    name: str, head: Any, rois: PooledRoIs, taken: Iterable[str]
) -> dict[str, Tensor]:
    extras = head.detect(rois)
    if not isinstance(extras, dict) or any(
        x.shape[:1] != rois.labels.shape for x in extras.values()
    ):
        raise InputError(
            f"The head {name}'s detect() must return a dict of tensors, a row per RoI."
        )
    _check_names(name, extras, [*taken, *_FIELDS])
    return extras


def _check_names(head: str, names: Iterable[str], taken: list[str]) -> None:
    for name in names:
        if name in taken:
            raise InputError(f"The head {head} returns {name!r}, which is taken. Rename it.")
