"""apex's CUDA SyncBatchNorm, as of apex 25.05, the last release that has it."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detbench.console import log
from detbench.errors import first_line
from detbench.norms.batch import SyncBatchNorm
from detbench.norms.layout import check_channels


class ApexAdapter:
    """A mixin for apex's layer that handles the inputs which apex does not support."""

    def forward(self: Any, x: Tensor) -> Tensor:
        check_channels(x, self.num_features)
        if not self.training and self.track_running_stats:
            # In eval mode, apex's forward() fails on 2-D input.
            return F.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        dtype = x.dtype
        if dtype == torch.bfloat16:  # apex's kernels take only fp32 and fp16.
            x = x.float()
        return super().forward(x).to(dtype)  # type: ignore[misc]


def apex_sync_batch_norm(channels: int, *, on_gpu: bool = True, **settings: Any) -> nn.Module:
    """Make apex's layer where it can run, and otherwise ours, which computes the same."""
    return _layer_class(on_gpu)(channels, **settings)


@cache
def _layer_class(on_gpu: bool) -> type[nn.Module]:
    """Return apex's adapted class, or ours. The cache makes the warning appear only once."""
    try:
        from apex.parallel import SyncBatchNorm as ApexLayer
    except Exception as error:  # PyPI's `apex` is another project, and can fail in any way.
        reason = f"apex.parallel does not import ({first_line(error)})"
    else:
        if hasattr(ApexLayer, "syncbn_import_error"):
            reason = "apex lacks its CUDA extension, and its stand-in ignores ranks' batch sizes"
        elif not on_gpu:
            reason = "apex's layer runs only on a GPU"
        else:
            return type("ApexSyncBatchNorm", (ApexAdapter, ApexLayer), {})
    log.warning(f"ApexSyncBN: {reason}. Using detbench's SyncBN, which computes the same.")
    return SyncBatchNorm
