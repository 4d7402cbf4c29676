"""Passes batches from loader workers to the training process through reused shared memory.

torch's own way shares each tensor afresh. That costs a socket connection for every tensor, and a
page fault on each side for every page. Here a worker keeps a block of shared memory for each of a
few slots, and sends each block only once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64  # bytes


class _Region(NamedTuple):
    """Where a tensor lies in a block."""

    start: int
    end: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def view_of(self, block: Tensor) -> Tensor:
        return block[self.start : self.end].view(self.dtype).view(self.shape)


# Not a named tuple, which the DataLoader would take apart and rebuild.
@dataclass
class Parcel:
    """What goes through the loader's queue in place of a named tuple of tensors."""

    tuple_type: Callable[..., Any]
    regions: list[_Region]
    block_id: tuple[int, int]  # the worker and its slot
    new_block: Tensor | None  # None if the receiver has the block already


class Sender:
    """A worker's side: copies tensors into its blocks."""

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}

    def pack(self, tensors: tuple[Tensor, ...], worker: int, slot: int) -> Parcel:
        """Write a named tuple into a slot's block, whose last parcel must have been unpacked."""
        regions = []
        size = 0
        for tensor in tensors:
            regions.append(_Region(size, size + tensor.nbytes, tensor.dtype, tuple(tensor.shape)))
            size += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
        new_block = None
        if slot not in self._blocks or len(self._blocks[slot]) < size:
            # Shared here, so that a full /dev/shm raises. If the queue's thread did it, the batch
            # would be dropped, and the run would hang.
            new_block = torch.empty(size, dtype=torch.uint8).share_memory_()
            self._blocks[slot] = new_block
        for region, tensor in zip(regions, tensors, strict=True):
            region.view_of(self._blocks[slot]).copy_(tensor)
        return Parcel(type(tensors), regions, block_id=(worker, slot), new_block=new_block)


class Receiver:
    """The training process's side: copies tensors out of all workers' blocks."""

    def __init__(self, *, pin: bool) -> None:
        self._pin = pin
        self._blocks: dict[tuple[int, int], Tensor] = {}

    def unpack(self, parcel: Parcel) -> Any:
        """Return a copy of the named tuple that was packed, which frees its slot."""
        if parcel.new_block is not None:
            self._blocks[parcel.block_id] = parcel.new_block
        block = self._blocks[parcel.block_id]
        tensors = []
        for region in parcel.regions:
            tensor = torch.empty(region.shape, dtype=region.dtype, pin_memory=self._pin)
            _copy_bytes(block[region.start : region.end], tensor.view(-1).view(torch.uint8))
            tensors.append(tensor)
        return parcel.tuple_type(*tensors)


def _copy_bytes(source: Tensor, target: Tensor) -> None:
    """Copy by a vectorised loop on this thread.

    torch's copy would wake its threads, which then take cores from the workers. NumPy's copy calls
    `memmove`, which on an EPYC took half as long again.
    """
    np.positive(source.numpy(), out=target.numpy())
