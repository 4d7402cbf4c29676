"""One update: forward, backward, all-reduce and SGD. Nothing here waits for the device."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from detbench import distributed
from detbench.engine.objective import Objective, Terms
from detbench.engine.solver import Solver
from detbench.norms.kinds import live_norms
from detbench.structures import Batch


class Outcome(NamedTuple):
    """What one step measured, over the global batch."""

    terms: dict[str, float]
    grad_norm: float  # before clipping; the step was skipped if it is not finite
    loss_scale: float

    @property
    def losses(self) -> dict[str, float]:
        return {name: value for name, value in self.terms.items() if name.startswith("loss_")}


class Step:
    def __init__(self, objective: Objective, solver: Solver) -> None:
        self.objective, self.solver = objective, solver
        self.forward = _replicated(objective) if distributed.is_active() else objective
        self.statistics = _Statistics(objective.model)
        self._names: tuple[str, ...] = ()
        self._unread: list[Tensor] = []

    def __call__(self, batch: Batch, lr: float) -> None:
        before, scale = self.statistics.snapshot(), self.solver.loss_scale
        terms: Terms = self.forward(batch.to(self.objective.device))
        counts = distributed.total(terms.counts)
        # DDP averages over the ranks, which leaves the gradient of the global mean.
        (terms.loss(counts) * scale * distributed.world_size()).backward()
        norm = self.solver.update(lr)
        self.statistics.restore(before, unless=norm.isfinite())
        self._names = terms.names
        shares = terms.totals.detach() / counts.clamp(min=1)
        self._unread.append(torch.cat([shares, norm.view(1), scale.view(1)]))

    def outcomes(self) -> list[Outcome]:
        """Wait for the steps since the last call, and return what they measured."""
        rows, self._unread = torch.stack(self._unread), []
        means, rest = distributed.total(rows[:, :-2].contiguous()).tolist(), rows[:, -2:].tolist()
        return [
            Outcome(dict(zip(self._names, x, strict=True)), *y)
            for x, y in zip(means, rest, strict=True)
        ]


class _Statistics:
    """The buffers that a forward pass changes, handled in a few calls however many they are."""

    def __init__(self, model: nn.Module) -> None:
        self._buffers = [x for norm in live_norms(model).values() for x in norm.buffers()]
        self._dtypes = list(dict.fromkeys(x.dtype for x in self._buffers))

    def snapshot(self) -> list[Tensor]:
        return [torch.cat(group) for group in self._groups()]

    def restore(self, snapshot: list[Tensor], *, unless: Tensor) -> None:
        self._assign(
            [
                torch.where(unless, new, old)
                for old, new in zip(snapshot, self.snapshot(), strict=True)
            ]
        )

    def adopt_first_ranks(self) -> None:
        """Plain BN's statistics differ between ranks, but all must evaluate what rank 0 saves."""
        self._assign([distributed.from_first_rank(values) for values in self.snapshot()])

    def _assign(self, snapshot: list[Tensor]) -> None:
        for group, values in zip(self._groups(), snapshot, strict=True):
            torch._foreach_copy_(group, values.split([len(x) for x in group]))

    def _groups(self) -> list[list[Tensor]]:
        # Viewed anew each time, because apex gives its buffers new storage with every step.
        return [[x.view(-1) for x in self._buffers if x.dtype == dtype] for dtype in self._dtypes]


def _replicated(objective: Objective) -> nn.Module:
    # Every rank loads the weights itself, and running statistics do not enter a training step,
    # so buffers need no broadcast here. The keyword for that was renamed in torch 2.13.
    known = inspect.signature(DistributedDataParallel).parameters
    quiet: dict[str, Any] = {
        "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False
    }
    return DistributedDataParallel(objective, gradient_as_bucket_view=True, **quiet)
