"""Times the training step, alone and fed by the loader."""

import time
from collections.abc import Iterable
from contextlib import closing
from itertools import cycle, islice
from statistics import fmean
from typing import NamedTuple

import torch

from detbench import distributed
from detbench.acceleration.flops import convolution_flop_rate, count_flops
from detbench.config.node import Config
from detbench.runtime.allocator import freed_memory_kept
from detbench.runtime.device import device_name, peak_memory_mib
from detbench.runtime.precision import dtype_name
from detbench.structures import Batch
from detbench.training.losses import shape_of
from detbench.workflows.session import open_session
from detbench.workflows.setup import Run, set_up

_WARM_UP_STEPS, _HELD_BATCHES = 3, 4


class Timing(NamedTuple):
    images_per_second: float
    peak_mib: float


class Benchmark(NamedTuple):
    setting: str
    step: Timing
    with_loader: Timing
    step_flop_rate: float  # per second, on one device
    convolution_flop_rate: float


def bench(cfg: Config, steps: int | None) -> Benchmark:
    """Take full steps at a learning rate of 0, so that every timing sees the same weights."""
    untested = Config.of(cfg.chosen() | {"SOLVER.TEST_PERIOD": 0, "SOLVER.EARLY_STOP": 0})
    with open_session(untested, log_to_stderr=True) as (cfg, policy, _):
        device = policy.device
        on_gpu = policy.queues_work
        steps = steps or (100 if on_gpu else 5)
        with closing(set_up(cfg, policy, None, testing=False)) as run, freed_memory_kept():
            held = list(run.feed.steps(0, _HELD_BATCHES))
            alone = _time_alone(run, held, steps)
            # Batches that workers made ahead of time would flatter the loader, so they are used up.
            lead = _WARM_UP_STEPS + (2 * cfg.DATALOADER.NUM_WORKERS if on_gpu else 0)
            fed = _time(run, run.feed.steps(0, lead + steps), lead, steps)
        objective = run.step.objective
        flops = [sum(count_flops(objective, x.to(device)) for x in parts) for parts in held]
        timed_flops = fmean(islice(cycle(flops), _WARM_UP_STEPS, _WARM_UP_STEPS + steps))
        step_rate = timed_flops * alone.images_per_second / cfg.SOLVER.IMS_PER_BATCH
        convolution_rate = convolution_flop_rate(device, objective.dtype, 32 if on_gpu else 1)
        canvases = sorted({"{}x{}".format(*shape_of(parts[0])) for parts in held})
        setting = (
            f"{distributed.world_size()} x {device_name(device)}, torch {torch.__version__}, "
            f"{dtype_name(objective.dtype)}, {objective.fast.options}, "
            f"batch {cfg.SOLVER.IMS_PER_BATCH} on {', '.join(canvases)}, {steps} steps"
        )
        return Benchmark(setting, alone, fed, step_rate, convolution_rate)


def _time_alone(run: Run, held: list[tuple[Batch, ...]], steps: int) -> Timing:
    on_device = [tuple(x.to(run.policy.device) for x in parts) for parts in held]
    return _time(run, cycle(on_device), _WARM_UP_STEPS, steps)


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
