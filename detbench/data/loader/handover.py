"""Passes batches from loader workers to the training process through reused shared memory.

torch's own way shares each tensor afresh. That costs a socket connection for every tensor, and a
page fault on each side for every page. Here a worker keeps a few blocks, and sends each one once.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64  # bytes


class _Place(NamedTuple):
    """Where a tensor lies in a block."""

    start: int
    end: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def within(self, block: Tensor) -> Tensor:
        return block[self.start : self.end].view(self.dtype).view(self.shape)


class Parcel:
    """What goes through the loader's queue in place of a named tuple of tensors."""

    def __init__(
        self, kind: Any, places: list[_Place], key: tuple[int, int], new_block: Tensor | None
    ) -> None:
        self.kind = kind
        self.places = places
        self.key = key  # the worker and its slot
        self.new_block = new_block  # None if the receiver has it already


class Sender:
    """A worker's side."""

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}

    def pack(self, tensors: Any, worker: int, slot: int) -> Parcel:
        """Write into a slot's block, whose last parcel must have been unpacked."""
        places = []
        size = 0
        for tensor in tensors:
            places.append(_Place(size, size + tensor.nbytes, tensor.dtype, tuple(tensor.shape)))
            size += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        new_block = None
        if slot not in self._blocks or len(self._blocks[slot]) < size:
            # Left to the queue's thread, a full /dev/shm would drop the batch, and hang the run.
            new_block = torch.empty(size, dtype=torch.uint8).share_memory_()
            self._blocks[slot] = new_block
        for place, tensor in zip(places, tensors, strict=True):
            place.within(self._blocks[slot]).copy_(tensor)
        return Parcel(type(tensors), places, (worker, slot), new_block)


class Receiver:
    """The training process's side."""

    def __init__(self, *, pin: bool) -> None:
        self._pin = pin
        self._blocks: dict[tuple[int, int], Tensor] = {}

    def unpack(self, parcel: Parcel) -> Any:
        """Copy the tensors out, which frees their slot."""
        if parcel.new_block is not None:
            self._blocks[parcel.key] = parcel.new_block
        block = self._blocks[parcel.key]
        tensors = []
        for place in parcel.places:
            tensor = torch.empty(place.shape, dtype=place.dtype, pin_memory=self._pin)
            _copy_bytes(block[place.start : place.end], tensor.view(-1).view(torch.uint8))
            tensors.append(tensor)
        return parcel.kind(*tensors)


def _copy_bytes(source: Tensor, target: Tensor) -> None:
    """Copy by a vectorised loop on this thread.

    torch's copy would wake its threads, which then take cores from the workers. numpy's calls
    `memmove`, which on an EPYC took half as long again.
    """
    np.positive(source.numpy(), out=target.numpy())
