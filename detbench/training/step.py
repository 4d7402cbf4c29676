"""One update: forward, backward, all-reduce and SGD. Nothing here waits for the device."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from detbench import distributed
from detbench.errors import InputError, some
from detbench.structures import Batch
from detbench.training.losses import LossModule, LossTerms
from detbench.training.replicas import NormState, replicate
from detbench.training.solver.solver import Solver


class StepMetrics(NamedTuple):
    """What one step measured, over the global batch."""

    terms: dict[str, float]
    counts: dict[str, float]  # how many values each term is the mean of
    grad_norm: float  # before clipping; the step was skipped if it is not finite
    loss_scale: float

    @property
    def losses(self) -> dict[str, float]:
        return {name: value for name, value in self.terms.items() if name.startswith("loss_")}


class Step:
    def __init__(
        self,
        objective: LossModule,
        solver: Solver,
        upload: Callable[[Batch], Batch],
        *,
        allow_unused: bool = False,
    ) -> None:
        self.upload = upload
        self.objective, self.solver, self.allow_unused = objective, solver, allow_unused
        self.norm_state = NormState(objective.model)
        joined = distributed.is_active()
        self._replica = replicate(objective, self.norm_state, allow_unused) if joined else None
        self._names: tuple[str, ...] = ()
        self._unread: list[tuple[Tensor, Tensor, Tensor]] = []

    def __call__(self, parts: Sequence[Batch], lr: float) -> None:
        """Update from the mean gradient of a batch's parts, each normalised by itself."""
        before, scale = self.norm_state.snapshot(), self.solver.loss_scale
        shares, counts = [], []
        for number, batch in enumerate(parts, 1):
            with (
                self._replica.no_sync() if self._replica and number < len(parts) else nullcontext()
            ):
                terms: LossTerms = (self._replica or self.objective)(self.upload(batch))
                counts.append(distributed.all_reduce_sum(terms.counts))
                # DDP averages over the ranks, which leaves the gradient of the global mean.
                weight = distributed.world_size() / len(parts)
                (terms.loss(counts[-1]) * scale * weight).backward()
            shares.append(terms.totals.detach() / counts[-1].clamp(min=1))
        self._check_all_used()
        norm = self.solver.update(lr)
        self.norm_state.restore(before, unless=norm.isfinite())
        self._names = terms.names
        share, count = torch.stack(shares).mean(0), torch.stack(counts).sum(0)
        self._unread.append((share, count, torch.stack([norm, scale])))

    def outcomes(self) -> list[StepMetrics]:
        """Wait for the steps since the last call, and return what they measured."""
        shares, counts, rest = (torch.stack(column) for column in zip(*self._unread, strict=True))
        self._unread.clear()
        terms, sizes = (
            [dict(zip(self._names, row, strict=True)) for row in x.tolist()]
            for x in (distributed.all_reduce_sum(shares), counts)
        )
        return [StepMetrics(x, y, *z) for x, y, z in zip(terms, sizes, rest.tolist(), strict=True)]

    def _check_all_used(self) -> None:
        """An error on one process too, so that a config means the same on any number."""
        unused = [name for name, x in self.solver.parameters.items() if x.grad is None]
        if unused and not self.allow_unused:
            raise InputError(
                f"{len(unused)} parameters got no gradient: {some(unused, 10)}. On several "
                "processes, DDP would wait for them for ever. Use, remove or freeze them, or set "
                "SOLVER.ALLOW_UNUSED_PARAMETERS True."
            )
