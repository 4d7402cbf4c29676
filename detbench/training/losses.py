"""The model's losses as two vectors, computed in the fast way wherever a batch fits it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from detbench.acceleration.accelerate import ShapeDispatcher
from detbench.modeling.detector import GeneralizedRCNN
from detbench.ops.modes import PLAIN, ExecutionMode
from detbench.structures import Batch

Shape = tuple[int, ...]


class LossTerms(NamedTuple):
    """K tallies. Those whose names start with `loss_` are minimised."""

    names: tuple[str, ...]
    totals: Tensor  # [K]
    counts: Tensor  # [K]

    def loss(self, counts: Tensor) -> Tensor:
        means = self.totals / counts.clamp(min=1)
        pairs = zip(self.names, means, strict=True)
        return torch.stack([x for name, x in pairs if name.startswith("loss_")]).sum()


Forward = Callable[[Batch], LossTerms]


def shape_of(batch: Batch) -> Shape:
    """Return the canvas's height and width, and the number of ground-truth slots."""
    return (*batch.images.shape[1:3], batch.boxes.shape[1])


def compute_losses(model: nn.Module, batch: Batch, mode: ExecutionMode) -> LossTerms:
    tallies = model(batch, mode)
    totals = torch.stack([tally.total.float() for tally in tallies.values()])
    counts = torch.stack([tally.count.float() for tally in tallies.values()])
    return LossTerms(tuple(tallies.keys()), totals, counts)


class LossModule(nn.Module):
    """The module that DDP wraps."""

    def __init__(self, model: GeneralizedRCNN, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.device, self.dtype = model, device, dtype
        self.fast = ShapeDispatcher()

    def forward(self, batch: Batch) -> LossTerms:
        function = self.fast.find(batch) or self.plain
        return function(batch)

    def plain(self, batch: Batch) -> LossTerms:
        with self.autocast():
            return compute_losses(self.model, batch, PLAIN)

    def autocast(self) -> torch.autocast:
        # A graph would go on reading cached casts of the weights as they were at its capture.
        mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype, enabled=mixed, cache_enabled=False)
