"""Copies to and from the device. On a GPU, the host waits for none of it."""

from collections import deque

import torch
from torch import Tensor

from detbench.runtime.device import policy_for
from detbench.runtime.precision import widest_float
from detbench.structures import Batch

_QUEUED_BATCHES = 2


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Copy a batch on the current stream. Its float64 fields become fp32 where they must."""
    batch = batch._replace(fields=batch.fields.to(widest_float(device)))
    return batch.to(device, non_blocking=policy_for(device).queues_work)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy one tensor from the host, on the current stream."""
    if policy_for(device).queues_work:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Download:
    """A copy to the host. Its `tensor` may be read once it has arrived."""

    def __init__(self, source: Tensor) -> None:
        self._arrival = None
        if policy_for(source.device).queues_work:
            self.tensor = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
            self.tensor.copy_(source, non_blocking=True)
            self._arrival = torch.cuda.Event()
            self._arrival.record(torch.cuda.current_stream(source.device))
        else:
            self.tensor = source.cpu()

    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()


class Uploader:
    """Copies on a stream of its own, and keeps the host from running far ahead of the GPU.

    Each queued batch holds memory on both sides, and delays the answer to a signal.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._latest: Batch | None = None
        # A batch is held until the work on it has finished. Freed sooner, its memory could go to
        # the next upload, whose stream does not wait for that work.
        self._in_use: deque[tuple[Batch, torch.cuda.Event]] = deque()

    def __call__(self, batch: Batch) -> Batch:
        """Upload a batch. All work on the one before must have been queued."""
        computing = torch.cuda.current_stream(self._device)
        finished = torch.cuda.Event(blocking=True)
        finished.record(computing)
        if self._latest is not None:
            self._in_use.append((self._latest, finished))
        if len(self._in_use) > _QUEUED_BATCHES:
            # The GPU has the work of two more batches in its queue, so this never leaves it idle.
            _, oldest_finished = self._in_use[0]
            oldest_finished.synchronize()
            self._in_use.popleft()
        with torch.cuda.stream(self._stream):
            self._latest = to_device(batch, self._device)
        computing.wait_stream(self._stream)
        return self._latest
