"""Replays the forward and backward passes as CUDA graphs.

They are two graphs, so that the division by all ranks' counts and DDP's all-reduce stay outside.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from detbench.engine.objective import Forward, Terms
from detbench.structures import Batch

T = TypeVar("T")


class Recorder(Protocol):
    def warm_up(self, work: Callable[[], object]) -> None: ...

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Return the work's output tensors, and a function that fills them anew."""


class CudaRecorder:
    """Its graphs share their memory, so a pair must have finished before another starts."""

    def __init__(self) -> None:
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], object]) -> None:
        """Compile, tune and allocate workspaces, none of which a capture allows."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            for _ in range(3):
                work()
        torch.cuda.synchronize()

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream even after a failed capture. `thread_local` lets
        # NCCL's watchdog and the loader's pinning thread go on meanwhile.
        capture = torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local")
        with torch.cuda.stream(self.stream), capture:
            outputs = work()
        return outputs, graph.replay


class Graphed:
    """A `Forward` for batches of one shape."""

    def __init__(
        self, forward: Forward, parameters: list[Tensor], example: Batch, recorder: Recorder
    ) -> None:
        self.parameters = parameters
        self.batch = Batch(*(tensor.clone() for tensor in example))
        pending: list[Tensor] = []  # Emptied by backward, so no autograd node outlives capture.

        def run_forward() -> Terms:
            with torch.enable_grad():
                terms = forward(self.batch)
            pending.append(terms.totals)
            return terms._replace(totals=terms.totals.detach())

        def run_backward(seed: Tensor) -> tuple[Tensor | None, ...]:
            return torch.autograd.grad(pending.pop(), parameters, seed, allow_unused=True)

        recorder.warm_up(lambda: run_backward(torch.ones_like(run_forward().totals)))
        self.terms, self.replay_forward = recorder.record(run_forward)
        self.seed = torch.ones_like(self.terms.totals)
        self.gradients, self.replay_backward = recorder.record(lambda: run_backward(self.seed))

    def __call__(self, batch: Batch) -> Terms:
        for target, tensor in zip(self.batch, batch, strict=True):
            target.copy_(tensor, non_blocking=True)
        totals = _Replay.apply(self, *self.parameters)
        return Terms(self.terms.names, totals, self.terms.counts.clone())


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: Graphed, *parameters: Tensor) -> Tensor:
        ctx.graphed = graphed
        graphed.replay_forward()
        return graphed.terms.totals.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        ctx.graphed.seed.copy_(seed)
        ctx.graphed.replay_backward()
        # Autograd copies a gradient that someone else holds, so the next replay spares `.grad`.
        return None, *ctx.graphed.gradients
