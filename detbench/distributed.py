"""The process group. Every function here also works in a single process without one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def is_active() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_active() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    return dist.get_world_size() if is_active() else int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def cores() -> int:
    """Return this process's share of the machine's cores."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (usable or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the launcher's other processes, unless there are none or the caller already has."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if is_active() or world_size() == 1:
        yield
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield
    # Not in a `finally`: after a failure, NCCL would wait here for the other ranks.
    barrier()
    dist.destroy_process_group()


def total(tensor: Tensor) -> Tensor:
    """Return the sum of a tensor over all ranks, without gradient."""
    result = tensor.detach().clone()
    if world_size() > 1:
        dist.all_reduce(result)
    return result


def gather(value: T) -> list[T]:
    """Return every rank's value, in rank order, on every rank."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def barrier() -> None:
    gather(None)


def from_first_rank(tensor: Tensor) -> Tensor:
    """Return rank 0's tensor on every rank."""
    result = tensor.detach().clone()
    if world_size() > 1:
        dist.broadcast(result, 0)
    return result
