"""Lets passes run without leaving the model's buffers or mode changed."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Undo what trial passes do to running statistics."""
    before = [buffer.detach().clone() for buffer in model.buffers()]
    yield
    for buffer, saved in zip(model.buffers(), before, strict=True):
        if buffer.grad_fn is not None:  # A norm has computed it from its input, graph and all.
            buffer.detach_()
        buffer.copy_(saved)


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    if all(mode == training for mode in modes.values()):  # as in each call of a `Predictor`
        yield
        return
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
