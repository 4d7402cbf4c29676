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
    """Goes in front of apex's class, and keeps from it the input that it cannot take."""

    def forward(self: Any, x: Tensor) -> Tensor:
        check_channels(x, self.num_features)
        if not self.training and self.track_running_stats:  # Its own fails on 2-D input.
            mean, var = self.running_mean, self.running_var
            return F.batch_norm(x, mean, var, self.weight, self.bias, eps=self.eps)
        # Its kernels know fp32 and fp16 only.
        return super().forward(x.float() if x.dtype == torch.bfloat16 else x).to(x.dtype)  # type: ignore[misc]


def apex_sync_batch_norm(channels: int, *, on_gpu: bool = True, **settings: Any) -> nn.Module:
    """Make apex's layer where it can run, and otherwise ours, which computes the same."""
    return _layer_class(on_gpu)(channels, **settings)


@cache
def _layer_class(on_gpu: bool) -> type[nn.Module]:
    try:
        from apex.parallel import SyncBatchNorm as theirs
    except Exception as error:  # PyPI's `apex` is another project, and can fail in any way.
        reason = f"apex.parallel does not import ({first_line(error)})"
    else:
        if hasattr(theirs, "syncbn_import_error"):
            reason = "apex lacks its CUDA extension, and its stand-in ignores ranks' batch sizes"
        elif not on_gpu:
            reason = "apex's layer runs only on a GPU"
        else:
            return type("ApexSyncBatchNorm", (ApexAdapter, theirs), {})
    log.warning(f"ApexSyncBN: {reason}. Using detbench's SyncBN, which computes the same.")
    return SyncBatchNorm
