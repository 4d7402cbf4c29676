"""Lets inference fold, cast and pack each layer's weights once, instead of at every call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from detbench.ops.convolution import PackedConv, PackedLinear


class PackedForms(dict[torch.dtype, PackedConv | PackedLinear]):
    """A layer's packed form for each dtype that it has run in."""

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedForms, ()  # oneDNN's tensors cannot be copied, so a copy packs its own.


class Packable(nn.Module):
    """A layer that keeps its packed weights, while `packed` is not None."""

    packed: PackedForms | None = None


def pack_weights(model: nn.Module) -> None:
    """Let each layer pack its weights on its next call, and reuse them from then on.

    The model must then stay in eval mode and on its device, and no weight may change.
    """
    for layer in _unpacked_layers(model):
        layer.packed = PackedForms()


@contextmanager
def weights_packed(model: nn.Module) -> Iterator[None]:
    """Apply `pack_weights` within a block. Only the layers that were packed before it stay so."""
    layers = _unpacked_layers(model)
    pack_weights(model)
    try:
        yield
    finally:
        for layer in layers:
            del layer.packed


def _unpacked_layers(model: nn.Module) -> list[Packable]:
    return [x for x in model.modules() if isinstance(x, Packable) and x.packed is None]
