"""Lets the ranks try something, and all go on or all give up."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from detbench import distributed
from detbench.errors import Mismatch, first_line

T = TypeVar("T")


class Failed(Exception):
    """Raised on every rank, when work has failed on any."""

    def __init__(self, reason: str, *, mismatch: bool = False, out_of_memory: bool = False) -> None:
        super().__init__(reason)
        self.mismatch = mismatch
        self.out_of_memory = out_of_memory


def together(work: Callable[[], T]) -> T:
    """Do work on all ranks. Return its result or, if it failed on any, raise Failed on all."""
    result: Any = None
    own = None
    try:
        result = work()
    except Mismatch as error:
        own = Failed(str(error), mismatch=True)
    except torch.OutOfMemoryError as error:
        own = Failed(first_line(error)[:200], out_of_memory=True)
    except Exception as error:  # Compilers, drivers and kernels fail in many ways.
        own = Failed(f"{type(error).__name__}: {first_line(error)}")
    for failed in distributed.gather(own):
        if failed:
            raise failed
    return result


def either_agrees(first: Callable[[], None], second: Callable[[], None]) -> None:
    """Rounding can tip one batch's few positive samples, so a mismatch gets a second try."""
    try:
        first()
    except Failed as failed:
        if not failed.mismatch:
            raise
        second()
