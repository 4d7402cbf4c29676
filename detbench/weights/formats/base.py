"""The interface of a weight format: it is given a `WeightFile`, and returns `Weights`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from detbench.weights.record import Weights


@dataclass(frozen=True)
class WeightFile:
    """An opened file whose format is not known yet.

    Attributes:
        source: the path, URL or name that the user gave, for messages.
        tensors: its state dict, under the file's own names less DDP's `module.` prefix. Arrays
            have become tensors, and all floating-point values are fp32.
        content: its top-level entries as they were saved, such as `config` or `__author__`.
        metadata: what torch saves beside a state dict for each module, such as `{"version": 2}`.
            It is empty if the file has none.
    """

    source: str
    tensors: dict[str, Tensor]
    content: dict[str, Any]
    metadata: dict[str, Any]


WeightFormat = Callable[[WeightFile], Weights | None]
"""Reads a file, or returns None if it is in another format. It must not modify the file's dicts.

It raises `InputError` for a file that is in its format but cannot be used.
"""
