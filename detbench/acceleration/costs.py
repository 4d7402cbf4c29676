"""Weighs what compiling costs against what it saves, from times taken on this machine."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

import torch
from torch._inductor.runtime.runtime_utils import cache_dir

from detbench import distributed
from detbench.console import log
from detbench.norms.state import buffers_kept
from detbench.structures import Batch
from detbench.training.losses import LossModule
from detbench.training.solver.solver import trainable

# Until they are measured here, from a prototype on an H200: the seconds to compile one shape,
# their share that a warm cache leaves, and the least share of a plain pass that compiling saves.
_COLD_SECONDS, _WARM_SHARE, _SAVED_SHARE = 90, 0.25, 0.25


def compiling_pays(objective: LossModule, examples: list[Batch], passes: int) -> bool:
    """All ranks must call it together, and get rank 0's answer."""
    cost: float = _COLD_SECONDS * len(examples)
    with suppress(OSError, ValueError):
        cost = float(_record(objective, examples).read_text())
    saved = passes * _plain_seconds(objective, examples[0]) * _SAVED_SHARE
    log.info(f"Compiling should take about {cost:.0f} s, and save {saved:.0f} s or more")
    return distributed.gather(saved > cost)[0]


def record_cost(objective: LossModule, examples: list[Batch], seconds: float) -> None:
    """The note lies in torch's cache of compiled code, and so goes when that does."""
    with suppress(OSError):
        file = _record(objective, examples)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(seconds if file.exists() else seconds * _WARM_SHARE))


def _record(objective: LossModule, examples: list[Batch]) -> Path:
    shapes = [[x.shape for x in batch] for batch in examples]
    key = repr((objective.model, shapes, objective.dtype, objective.device.type, torch.__version__))
    cache = Path(cache_dir())
    return cache / "detbench" / hashlib.sha256(key.encode()).hexdigest()[:16]


def _plain_seconds(objective: LossModule, batch: Batch) -> float:
    """Time a second forward and backward pass; the first loads kernels."""
    with buffers_kept(objective.model):
        for _ in range(2):
            started, terms = time.perf_counter(), objective.plain(batch)
            parameters = list(trainable(objective.model).values())
            loss = terms.loss(terms.counts)
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            gradients[0].sum().item()  # Waits for the device.
    return time.perf_counter() - started
