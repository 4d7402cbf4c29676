"""Decides how far to accelerate the training step, and prepares it for the commonest shapes."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch
from numpy.typing import NDArray

from detbench import distributed
from detbench.acceleration.accelerate import (
    PLAIN,
    AccelerationOptions,
    Examples,
    Failure,
    Workload,
    accelerate,
    convolutions_tuned,
)
from detbench.acceleration.costs import compiling_pays, record_cost
from detbench.acceleration.obstacles import fixed_shape_obstacle
from detbench.acceleration.together import Failed, together
from detbench.console import log
from detbench.data.images.resize import Size
from detbench.data.loader.batches import TrainLoader
from detbench.data.sampler import BatchPlan
from detbench.errors import InputError, Mismatch
from detbench.norms.kinds import is_synchronised
from detbench.ops.modes import FAST
from detbench.runtime.device import DevicePolicy, forget_peak_memory
from detbench.runtime.uploads import Uploader
from detbench.structures import Batch
from detbench.training.losses import LossModule, compute_losses, shape_of
from detbench.training.selfcheck import LossCheck

_STEPS_WORTH_A_GRAPH = 200
_PLANS_AHEAD = 1000

_Shape = tuple[Size, int]  # a canvas, and a number of ground-truth slots


def prepare_fast_path(
    setting: str, policy: DevicePolicy, objective: LossModule, feed: TrainLoader, steps: range
) -> TrainLoader:
    """Accelerate the objective as `ACCELERATE` asks, and return a feed whose batches fit it."""
    if not steps or not _is_wanted(setting, policy):
        return feed
    if obstacle := fixed_shape_obstacle(objective.model):
        failure = Failure("the model", obstacle)
        _refuse_if_on(setting, failure)
        _warn_of([failure], PLAIN)
        return feed
    slots = _object_slots(feed.sampler.object_counts)
    sampler = replace(feed.sampler, min_slots=slots)
    ahead = list(islice(sampler.plans(steps.start), _PLANS_AHEAD))
    upcoming = ahead[: len(steps)]
    shapes = _commonest_shapes(upcoming, len(sampler.canvases) or 2)
    examples = [_examples(shape, ahead, feed, policy.device) for shape in shapes]
    batches = [own.for_capture for own in examples]
    options = choose_options(setting, policy, objective, batches, len(steps) * feed.micro_batches)
    if not options:
        return feed

    every_canvas = bool(sampler.canvases) and all((x, slots) in shapes for x in sampler.canvases)
    every_batch_fits = every_canvas and sampler.object_counts.max() <= slots
    _accelerate(setting, objective, examples, options, every_batch_fits=every_batch_fits)
    if not objective.fast.options:
        return feed
    fitting = sum((plan.canvas, plan.slots) in shapes for plan in upcoming) / len(upcoming)
    if fitting < 0.9:
        log.warning(
            f"Only {fitting:.0%} of the batches have one of those shapes; the others take the "
            "plain way. DATALOADER.CANVASES 3 pads all to a few."
        )
    return replace(feed, sampler=sampler)


def choose_upload(
    setting: str, policy: DevicePolicy, feed: TrainLoader
) -> Callable[[Batch], Batch]:
    """Return what brings each batch to the device: on a GPU, a stream that has proved itself."""
    plain_upload = partial(Batch.to, device=policy.device)
    if setting == "off" or not policy.queues_work:
        return plain_upload
    batch, *_ = feed(0, 1)

    def proven_uploader() -> Uploader:
        uploader = Uploader(policy.device)
        for sent, arrived in zip(batch, uploader(batch), strict=True):
            if not torch.allclose(arrived.cpu(), sent, rtol=0, atol=0, equal_nan=True):
                raise Mismatch("a batch did not arrive as it was sent")
        return uploader

    try:
        return together(proven_uploader)
    except Failed as failed:
        log.warning(f"Uploads will not overlap the step, since their stream fails: {failed}.")
        return plain_upload


def choose_options(
    setting: str, policy: DevicePolicy, objective: LossModule, examples: list[Batch], passes: int
) -> AccelerationOptions:
    """Return what `ACCELERATE` asks for, in a run of so many forward passes."""
    if setting == "on":
        return AccelerationOptions(compile=True, capture=policy.supports_graphs)
    # Collectives inside a graph are untried on real hardware, so only `on` captures them.
    capture = passes >= _STEPS_WORTH_A_GRAPH and not _has_collectives(objective)
    with convolutions_tuned():  # This is the first pass at the commonest shape.
        pays = compiling_pays(objective, examples, passes)
    forget_peak_memory(objective.device)
    return AccelerationOptions(compile=pays, capture=capture)


def _has_collectives(objective: LossModule) -> bool:
    return distributed.world_size() > 1 and any(map(is_synchronised, objective.modules()))


def _is_wanted(setting: str, policy: DevicePolicy) -> bool:
    """On a CPU, the compiled step has been slower than the plain one wherever it was timed."""
    return setting == "on" or (setting == "auto" and policy.supports_graphs)


def _object_slots(counts: NDArray[np.int64]) -> int:
    """Return enough slots for every image or, if some are very crowded, for nearly every one."""
    needed = int(min(counts.max(), max(128, np.quantile(counts, 0.999))))
    return needed + -needed % 8


def _commonest_shapes(upcoming: list[BatchPlan], most: int) -> list[_Shape]:
    """Return the commonest shape, and those others that are frequent enough to prepare."""
    (first, _), *others = Counter((plan.canvas, plan.slots) for plan in upcoming).most_common(most)
    return [first, *(shape for shape, times in others if times >= len(upcoming) / 100)]


def _examples(
    shape: _Shape, plans: list[BatchPlan], feed: TrainLoader, device: torch.device
) -> Examples:
    """Make three batches of a shape, which differ unless the run has too few that fit into it."""
    (height, width), slots = shape
    fitting = [
        plan._replace(canvas=(height, width), slots=slots)
        for plan in plans
        if plan.canvas[0] <= height and plan.canvas[1] <= width and plan.slots <= slots
    ]
    first, second, third = (feed.example(plan).to(device) for plan in islice(cycle(fitting), 3))
    return Examples(for_capture=first, for_checks=(second, third))


def _accelerate(
    setting: str,
    objective: LossModule,
    examples: list[Examples],
    options: AccelerationOptions,
    *,
    every_batch_fits: bool,
) -> None:
    batches = [own.for_capture for own in examples]
    shapes = ", ".join("{}x{}".format(*shape_of(batch)) for batch in batches)
    log.info(f"Preparing the fast path, {options}, for {shapes}")
    started = time.perf_counter()
    failures = []

    def on_failure(failure: Failure) -> None:
        _refuse_if_on(setting, failure)
        failures.append(failure)

    workload = Workload(
        function=partial(compute_losses, objective.model, mode=FAST),
        reference=objective.plain,
        model=objective.model,
        autocast=objective.autocast,
        device=objective.device,
        has_collectives=_has_collectives(objective),
    )
    objective.fast = accelerate(
        workload,
        examples,
        options,
        LossCheck(objective),
        reference_runs_too=not every_batch_fits,
        on_failure=on_failure,
    )
    seconds = time.perf_counter() - started
    reached = objective.fast.options
    if failures:
        _warn_of(failures, reached)
    if reached:
        log.info(f"The fast path agrees with the plain one: {reached}, ready in {seconds:.0f} s")
    if reached.compile and not failures and distributed.local_rank() == 0:
        record_cost(objective, batches, seconds)


def _refuse_if_on(setting: str, failure: Failure) -> None:
    if setting != "on":
        return
    if failure.out_of_memory:
        raise torch.OutOfMemoryError(f"ACCELERATE auto would step down. {failure.reason}")
    raise InputError(
        f"ACCELERATE is on, but the fast path cannot run: {failure.reason}. Set ACCELERATE auto "
        "to leave out only what fails, or off to train in the plain way."
    )


def _warn_of(failures: list[Failure], reached: AccelerationOptions) -> None:
    stages: dict[str, str] = {}  # Two stages can fail for one reason.
    for failure in failures:
        stages.setdefault(failure.reason, failure.stage)
    causes = " ".join(f"Cause, in {stage}: {text.rstrip('.')}." for text, stage in stages.items())
    if reached:
        log.warning(f"The fast path steps down: it runs {reached} only. {causes}")
    else:
        log.warning(f"Training in the plain way, since the fast path cannot run. {causes}")
