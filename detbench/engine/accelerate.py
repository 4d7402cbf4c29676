"""Decides how far to take the fast way, builds it for the commonest batch shapes, and proves it."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detbench import distributed
from detbench.console import log
from detbench.data.planner import Plan
from detbench.device import forget_peak_memory
from detbench.engine import selfcheck
from detbench.engine.costs import compiling_pays, record_cost
from detbench.engine.graphs import CudaRecorder, Graphed
from detbench.engine.objective import Forward, Objective, Shape, Terms, compute_terms, shape_of
from detbench.engine.solver import trainable
from detbench.errors import InputError, first_line
from detbench.modeling.obstacles import fixed_shape_obstacle
from detbench.norms.calibration import buffers_kept
from detbench.norms.kinds import is_synchronised
from detbench.ops.ways import FAST
from detbench.structures import Batch

_STEPS_WORTH_A_GRAPH = 200


@dataclass(frozen=True)
class Effort:
    compile: bool
    capture: bool

    def __str__(self) -> str:
        return " and ".join(["compiled"] * self.compile + ["in CUDA graphs"] * self.capture)


def is_wanted(setting: str, device: torch.device) -> bool:
    return setting == "on" or (setting == "auto" and device.type == "cuda")


def choose_effort(
    setting: str, objective: Objective, examples: list[Batch], passes: int
) -> Effort | None:
    """Return what `ACCELERATE` asks for over so many forward passes, or None for the plain way."""
    if obstacle := fixed_shape_obstacle(objective.model):
        _give_up(setting, obstacle)
        return None
    if setting == "on":
        return Effort(compile=True, capture=objective.device.type == "cuda")
    # Collectives inside a graph are untried on real hardware, so only `on` captures them.
    syncs = distributed.world_size() > 1 and any(map(is_synchronised, objective.modules()))
    capture = passes >= _STEPS_WORTH_A_GRAPH and not syncs
    with _convolutions_tuned():  # This is the first pass at the commonest shape.
        effort = Effort(compiling_pays(objective, examples, passes), capture)
    forget_peak_memory(objective.device)
    return effort if effort.compile or effort.capture else None


def object_slots(counts: NDArray[np.int64]) -> int:
    """Return enough slots for every image or, if some are very crowded, for nearly every one."""
    needed = int(min(counts.max(), max(128, np.quantile(counts, 0.999))))
    return needed + -needed % 8


def commonest_shapes(upcoming: list[Plan], most: int) -> list[Plan]:
    """Return one plan of each shape that is frequent enough to be worth preparing."""
    times = Counter((plan.canvas, plan.slots) for plan in upcoming).most_common(most)
    shapes = [x for rank, (x, n) in enumerate(times) if not rank or n >= len(upcoming) / 100]
    return [next(x for x in upcoming if (x.canvas, x.slots) == shape) for shape in shapes]


def accelerate(objective: Objective, examples: list[Batch], effort: Effort, setting: str) -> None:
    """Give the objective a fast way for each example's shape, on all ranks or on none."""
    shapes = ", ".join("{}x{}".format(*shape_of(batch)) for batch in examples)
    log.info(f"Preparing the fast path, {effort}, for {shapes}")
    started, fast = time.perf_counter(), dict[Shape, Forward]()
    # The kernels go first and by themselves: a rank without a compiler then fails before any
    # other has entered SyncBN's collective calls.
    with buffers_kept(objective.model):
        failure = _failure(lambda: selfcheck.check_kernels(objective.device))
        failure = failure or _failure(lambda: fast.update(_build(objective, examples, effort)))
    if failure:
        _give_up(setting, failure)
        return
    objective.fast, objective.effort, seconds = fast, str(effort), time.perf_counter() - started
    log.info(f"The fast path agrees with the plain one; ready in {seconds:.0f} s")
    if effort.compile and distributed.local_rank() == 0:
        record_cost(objective, examples, seconds)


def _failure(work: Callable[[], None]) -> str | None:
    """Do the work on all ranks, and return why it failed on any."""
    reason = None
    try:
        work()
    except torch.OutOfMemoryError:
        raise  # The plain way would need still more.
    except selfcheck.Mismatch as error:
        reason = str(error)
    except Exception as error:  # Compilers, drivers and kernels fail in many ways.
        reason = f"{type(error).__name__}: {first_line(error)}"
    return next(filter(None, distributed.gather(reason)), None)


def _build(objective: Objective, examples: list[Batch], effort: Effort) -> dict[Shape, Forward]:
    compiled: Forward = partial(compute_terms, objective.model, way=FAST)
    if effort.compile:
        torch._dynamo.config.optimize_ddp = False  # It would cut the graph at DDP's buckets.
        compiled = torch.compile(compiled, fullgraph=True, dynamic=False)

    def forward(batch: Batch) -> Terms:
        with objective.autocast():
            return compiled(batch)

    parameters: dict[str, Tensor] = dict(trainable(objective.model))
    scale = 256 if objective.dtype == torch.float16 else 1
    measure = partial(selfcheck.measure, parameters=parameters, scale=scale)
    # The fast way goes first: cuDNN keeps its first choice for each shape, tuned or not.
    with _convolutions_tuned():
        found = [measure(forward, batch) for batch in examples]
    expected = [measure(objective.plain, batch) for batch in examples]
    forget_peak_memory(objective.device)
    ways: list[Forward] = [forward] * len(examples)
    if effort.capture:
        recorder = CudaRecorder()
        ways = [Graphed(forward, list(parameters.values()), batch, recorder) for batch in examples]
        found = list(map(measure, ways, examples))
    for fast, plain in zip(found, expected, strict=True):
        selfcheck.compare(fast, plain)
    return dict(zip(map(shape_of, examples), ways, strict=True))


def _give_up(setting: str, reason: str) -> None:
    if setting == "on":
        raise InputError(
            f"ACCELERATE is on, but the fast path cannot run: {reason}. Set ACCELERATE auto or "
            "off to train in the plain way."
        )
    log.warning(f"Training in the plain way, since the fast path cannot run: {reason}.")


@contextmanager
def _convolutions_tuned() -> Iterator[None]:
    """cuDNN remembers its choices. Left on, it would tune again for each new number of RoIs."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
