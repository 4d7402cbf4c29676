"""Keeps the ranks' copies of a model alike: gradients through DDP, and the state of the norms."""

import inspect
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from detbench import distributed
from detbench.modeling.components import components_of
from detbench.modeling.detector import GeneralizedRCNN
from detbench.norms.frozen import FrozenBatchNorm
from detbench.training.losses import LossModule


class NormState:
    """The buffers that a forward pass may change, in norms and plug-ins, handled in a few calls."""

    def __init__(self, model: nn.Module) -> None:
        assert isinstance(model, GeneralizedRCNN)
        norms = [norm for part in components_of(model) for norm in part.norms]
        owners = (*norms, *(x.module for x in components_of(model) if x.is_plugin))
        layers = dict.fromkeys(layer for owner in owners for layer in owner.modules())
        changing = [x for x in layers if x.training and not isinstance(x, FrozenBatchNorm)]
        self._places = [(x, name) for x in changing for name, _ in x.named_buffers(recurse=False)]
        # Batch norm never reads its running statistics in training. A user's module may.
        self.affects_training = not all(isinstance(layer, _BatchNorm) for layer, _ in self._places)

    def snapshot(self) -> list[Tensor]:
        return [torch.cat(group) for group in self._groups()]

    def restore(self, snapshot: list[Tensor], *, unless: Tensor) -> None:
        pairs = zip(snapshot, self.snapshot(), strict=True)
        self._assign([torch.where(unless, new, old) for old, new in pairs])

    def adopt_first_ranks(self) -> None:
        """Plain BN's statistics differ between ranks, but all must evaluate what rank 0 saves."""
        self._assign([distributed.from_first_rank(values) for values in self.snapshot()])

    def _assign(self, snapshot: list[Tensor]) -> None:
        for group, values in zip(self._groups(), snapshot, strict=True):
            torch._foreach_copy_(group, values.split([len(x) for x in group]))

    def _groups(self) -> list[list[Tensor]]:
        # Looked up each time, because some norms, apex's for one, replace their buffers.
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for layer, name in self._places:
            buffer = getattr(layer, name).detach()
            flat = buffer.as_strided([buffer.numel()], [1])  # a view, in any layout
            by_dtype.setdefault(buffer.dtype, []).append(flat)
        return list(by_dtype.values())


def replicate(
    objective: LossModule, norm_state: NormState, allow_unused: bool
) -> DistributedDataParallel:
    # A 1x1 kernel has one layout but several ways to write its strides, and DDP warns of that.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    known = inspect.signature(DistributedDataParallel).parameters
    renamed = "forward_sync_buffers" in known  # from torch 2.13
    keyword = "forward_sync_buffers" if renamed else "broadcast_buffers"
    buffers: dict[str, Any] = {keyword: norm_state.affects_training}
    replica = DistributedDataParallel(
        objective, gradient_as_bucket_view=True, find_unused_parameters=allow_unused, **buffers
    )
    if objective.device.type == "cpu" and distributed.world_size() > 2:
        replica.register_comm_hook(None, _mean_in_float64)
    return replica


def _mean_in_float64(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Make the order of a sum irrelevant, so that a resumed run is exact.

    DDP lays its buckets out anew after a process's first step, and with them that order.
    """
    work = dist.all_reduce(bucket.buffer().double(), async_op=True)
    assert work is not None
    return work.get_future().then(lambda done: (done.value()[0] / distributed.world_size()).float())
