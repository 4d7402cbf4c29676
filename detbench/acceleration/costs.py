"""Weighs what compiling costs against what it saves, from times taken on this machine."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn
from torch._inductor.runtime.runtime_utils import cache_dir

from detbench import distributed, outputs
from detbench.console import log
from detbench.errors import InputError

# These estimates come from a prototype on an H200.
_COLD_SECONDS_PER_SHAPE = 90  # used until this machine has compiled the model once
_WARM_SHARE = 0.25  # of a cold compilation's time, once torch has cached the result
_MIN_SAVED_SHARE = 0.25  # of a plain pass's time, that compiling saves


class CompileTime:
    """How long a model takes to compile for some inputs.

    The time is noted in torch's cache of compiled code, so clearing that cache forgets it too.
    """

    def __init__(
        self,
        model: nn.Module,
        examples: Iterable[Iterable[Tensor]],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        shapes = [[tensor.shape for tensor in example] for example in examples]
        identity = repr((model, shapes, dtype, device.type, torch.__version__))
        name = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self._file = Path(cache_dir()) / "detbench" / f"compile_seconds_{name}"
        self._shape_count = len(shapes)

    def estimate(self) -> float:
        """Return the seconds that compiling is expected to take."""
        with suppress(OSError, ValueError):
            return float(self._file.read_text())
        return _COLD_SECONDS_PER_SHAPE * self._shape_count

    def record(self, seconds: float) -> None:
        """Note a measured time. The first is that of a cold cache, so the next will be shorter."""
        with suppress(OSError, InputError):
            expected = seconds if self._file.exists() else seconds * _WARM_SHARE
            outputs.write_text(self._file, str(expected))


def compiling_pays(compile_seconds: float, plain_seconds: float) -> bool:
    """Tell whether to compile work that takes `plain_seconds` in all without compiling.

    Call on all ranks. All get rank 0's answer.
    """
    saved = plain_seconds * _MIN_SAVED_SHARE
    log.info(
        f"Compiling should take about {compile_seconds:.0f} s, and save {saved:.0f} s or more",
        extra={"brief": True},
    )
    return distributed.gather(saved > compile_seconds)[0]
