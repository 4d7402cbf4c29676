"""Copies batches to a GPU while it is still at the step before."""

from collections import deque

import torch

from detbench.structures import Batch

_QUEUED_BATCHES = 2


class Uploader:
    """Copies on a stream of its own, and keeps the host from running far ahead of the GPU.

    Each queued batch holds memory on both sides, and delays the answer to a signal.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._earlier_work: deque[torch.cuda.Event] = deque()

    def __call__(self, batch: Batch) -> Batch:
        computing = torch.cuda.current_stream(self._device)
        finished = torch.cuda.Event(blocking=True)
        finished.record(computing)
        self._earlier_work.append(finished)
        if len(self._earlier_work) > _QUEUED_BATCHES:
            # The GPU has the work of two more batches in its queue, so this never leaves it idle.
            self._earlier_work.popleft().synchronize()
        with torch.cuda.stream(self._stream):
            uploaded = batch.to(self._device)
        computing.wait_stream(self._stream)
        for tensor in uploaded:
            tensor.record_stream(computing)  # Or the next upload could take its memory too soon.
        return uploaded
