"""Times the training step, alone and fed by the loader."""

import time
from collections.abc import Iterable
from itertools import cycle, islice
from typing import NamedTuple

import torch

from detbench import distributed
from detbench.config.node import Config
from detbench.device import peak_memory_mib
from detbench.engine.objective import shape_of
from detbench.engine.session import open_session
from detbench.engine.setup import Run, set_up
from detbench.structures import Batch

_WARM_UP_STEPS, _HELD_BATCHES = 3, 4


class Timing(NamedTuple):
    images_per_second: float
    peak_mib: float


class Benchmark(NamedTuple):
    setting: str
    step: Timing
    with_loader: Timing


def bench(cfg: Config, steps: int | None) -> Benchmark:
    """Take full steps at a learning rate of 0, so that every timing sees the same weights."""
    untested = Config.of(cfg.chosen() | {"SOLVER.TEST_PERIOD": 0})
    with open_session(untested, log_to_stderr=True) as (cfg, device, _):
        steps = steps or (100 if device.type == "cuda" else 5)
        run = set_up(cfg, device, None, testing=False)
        objective = run.step.objective
        held = [tuple(x.to(device) for x in parts) for parts in run.feed.steps(0, _HELD_BATCHES)]
        alone = _time(run, cycle(held), _WARM_UP_STEPS, steps)
        canvases = sorted({"{}x{}".format(*shape_of(parts[0])) for parts in held})
        held.clear()
        # Batches that workers made ahead of time would flatter the loader, so they are used up.
        lead = _WARM_UP_STEPS + (2 * cfg.DATALOADER.NUM_WORKERS if device.type == "cuda" else 0)
        fed = _time(run, run.feed.steps(0, lead + steps), lead, steps)
        cpu = f"CPU ({torch.get_num_threads()} threads)"
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
        setting = (
            f"{distributed.world_size()} x {name}, torch {torch.__version__}, "
            f"{str(objective.dtype).removeprefix('torch.')}, "
            f"{objective.effort}, batch {cfg.SOLVER.IMS_PER_BATCH} on "
            f"{', '.join(canvases)}, {steps} steps"
        )
        return Benchmark(setting, alone, fed)


def _time(run: Run, batches: Iterable[tuple[Batch, ...]], lead: int, steps: int) -> Timing:
    device, stream = run.step.objective.device, iter(batches)

    def take(count: int) -> float:
        for batch in islice(stream, count):
            run.step(batch, lr=0)
        run.step.outcomes()  # Waits for the device.
        return time.perf_counter()

    started = take(lead)
    speed = steps * run.cfg.SOLVER.IMS_PER_BATCH / (take(steps) - started)
    # The peak is not reset here: a graph allocates its working memory only while it is captured.
    return Timing(speed, peak_memory_mib(device))
