"""Context managers that restore a model's buffers or its mode after some forward passes."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Restore the model's buffers, such as running statistics, when the block ends normally."""
    saved_buffers = [buffer.detach().clone() for buffer in model.buffers()]
    yield
    for buffer, saved in zip(model.buffers(), saved_buffers, strict=True):
        if buffer.grad_fn is not None:  # A user's norm has updated it without `no_grad`.
            buffer.detach_()
        buffer.copy_(saved)


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Put the model in train or eval mode, and afterwards give each module its own mode back."""
    modes = {module: module.training for module in model.modules()}
    # A `Predictor` comes here on each call, with a model that is already in eval mode.
    if all(mode == training for mode in modes.values()):
        yield
        return
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
