"""Makes batches, in worker processes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detbench import distributed
from detbench.data.augmentation import ColourJitter, render
from detbench.data.images.resize import stack
from detbench.data.loader.prefetch import prefetch
from detbench.data.sampler import BatchPlan, GlobalBatchSampler
from detbench.data.training_set import TrainingSet
from detbench.structures import Batch


@dataclass(frozen=True)
class BatchMaker:
    dataset: TrainingSet
    jitter: ColourJitter

    def __call__(self, plan: BatchPlan) -> Batch:
        shown = [render(sample, self.dataset, self.jitter) for sample in plan.samples]
        labels = _pad([x.labels for x in shown], plan.slots)
        return Batch(
            images=torch.from_numpy(stack([x.pixels for x in shown], plan.canvas)),
            sizes=torch.tensor([view.size for view in plan.samples]),
            seeds=torch.tensor([view.seed for view in plan.samples]),
            boxes=_pad([x.boxes for x in shown], plan.slots),
            labels=labels,
            valid=labels > 0,
            masks=_pad([x.masks for x in shown], plan.slots),
            mask_windows=_pad([x.mask_windows for x in shown], plan.slots).float(),
            keypoints=_pad([x.keypoints for x in shown], plan.slots),
            fields=_pad([x.fields for x in shown], plan.slots),
        )


@dataclass(frozen=True)
class TrainLoader:
    """This rank's share of the training batches."""

    sampler: GlobalBatchSampler
    make_batch: BatchMaker
    workers: int
    pin: bool
    micro_batches: int = 1  # in each batch, for gradient accumulation

    def __call__(self, start: int, steps: int) -> Iterator[Batch]:
        """Yield the parts of so many batches, one after the other."""
        plans = islice(self.sampler.plans(start), steps)
        shares = (self._share(plan, part) for plan in plans for part in range(self.micro_batches))
        return prefetch(self.make_batch, shares, workers=min(self.workers, steps - 1), pin=self.pin)

    def steps(self, start: int, steps: int) -> Iterator[tuple[Batch, ...]]:
        return zip(*[self(start, steps)] * self.micro_batches, strict=True)

    def example(self, plan: BatchPlan) -> Batch:
        return self.make_batch(self._share(plan, 0))

    def _share(self, plan: BatchPlan, part: int) -> BatchPlan:
        """Cut into parts first, so that a part is the same on any number of ranks."""
        return plan.share(part, self.micro_batches).share(
            distributed.rank(), distributed.world_size()
        )


def _pad(rows: list[NDArray[Any]], slots: int) -> Tensor:
    padded = np.zeros((len(rows), slots, *rows[0].shape[1:]), rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)
