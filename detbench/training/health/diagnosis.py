"""Explains why a run diverged or died."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from detbench import distributed
from detbench.config.node import Config
from detbench.errors import TrainingError, some
from detbench.norms.state import buffers_kept
from detbench.training.health.monitor import Fault
from detbench.training.solver.solver import trainable
from detbench.workflows.setup import Run

_USUAL_LR_PER_IMAGE = 0.02 / 16
_RESUME = "Change that and run again: it resumes from before the fault, or else starts anew."


def images_of(run: Run, iteration: int) -> str:
    plan, examples = next(run.feed.sampler.plans(iteration - 1)), run.feed.make_batch.dataset
    return (
        f"image ids {some((examples.image_id(view.sources[0].image) for view in plan.samples), 16)}"
    )


def divergence(run: Run) -> TrainingError:
    """All ranks must call it together."""
    health = run.health
    first, last = health.faults[0], health.faults[-1]
    traces = distributed.gather(_trace(run, last))
    return TrainingError(
        f"Training diverged at step {first.iteration} ({images_of(run, first.iteration)}): "
        f"{first.description}. {len(health.faults)} steps up to {last.iteration} failed likewise. "
        f"{min(traces)[1]}\n{_likely_causes(run, first.iteration)}\n{_RESUME}"
    )


def death(run: Run, iteration: int) -> TrainingError:
    health = run.health
    hidden = "Clipping has been hiding a divergence. " * health.clipped_hard
    anchors = "MODEL.RPN.ANCHOR_SIZES may not suit the objects, or the boxes not lie on them."
    return TrainingError(
        f"The run is dead at step {iteration}: {health.cause_of_death}. AP will stay near 0, "
        f"however the loss falls. {hidden}\n"
        f"{_likely_causes(run, iteration, *[anchors] * (not health.hazards))}\n"
        "Change that, and start in a new OUTPUT_DIR. SOLVER.DEAD_RUN_PATIENCE 0 trains on "
        "regardless."
    )


def _likely_causes(run: Run, iteration: int, *others: str) -> str:
    causes = [*run.health.hazards.values(), *_solver_causes(run.cfg, iteration), *others]
    if run.step.objective.dtype == torch.float16:
        causes.append("fp16 overflows above 65504. Use DTYPE bfloat16 or float32.")
    causes = causes or [
        f"SOLVER.BASE_LR {run.cfg.SOLVER.BASE_LR:g} may be too high for this model and a batch of "
        f"{run.cfg.SOLVER.IMS_PER_BATCH}. Halve it, or set SOLVER.CLIP_GRAD_NORM 10."
    ]
    return "\n  - ".join(["Likely cause:", *causes])


def _solver_causes(cfg: Config, iteration: int) -> Iterator[str]:
    solver = cfg.SOLVER
    usual = _USUAL_LR_PER_IMAGE * solver.IMS_PER_BATCH
    if 2 * usual <= solver.BASE_LR:
        yield (
            f"SOLVER.BASE_LR {solver.BASE_LR:g} is high for a batch of {solver.IMS_PER_BATCH}, "
            f"for which {usual:g} is usual. Lower it."
        )
    abrupt = solver.WARMUP_ITERS < 20 or solver.WARMUP_FACTOR > 0.01
    if abrupt and iteration <= max(solver.WARMUP_ITERS, 200):
        yield (
            f"The warm-up is abrupt (SOLVER.WARMUP_ITERS {solver.WARMUP_ITERS}, WARMUP_FACTOR "
            f"{solver.WARMUP_FACTOR:.3g}). Try 500 and 0.001."
        )


def _trace(run: Run, fault: Fault) -> tuple[int, str]:
    """Repeat a faulty step's batch, watching every layer. Return the finding and its precedence."""
    peaks: list[tuple[str, float]] = []  # in the order in which layers finish
    objective, parameters, broken = run.step.objective, trainable(run.model), list[str]()

    def watch(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.numel():
            peaks.append((name, output.detach().abs().max().item()))

    with ExitStack() as hooks, buffers_kept(run.model):
        for name, module in run.model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(watch, name)))
        for batch in run.feed(fault.iteration - 1, 1):
            terms = objective.plain(batch.to(objective.device))
            loss = terms.loss(terms.counts)
            gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
            pairs = zip(parameters, gradients, strict=True)
            broken += [name for name, x in pairs if not x.isfinite().all()]
    if layer := next((name for name, peak in peaks if not math.isfinite(peak)), None):
        return 0, f"The first layer to go non-finite is {layer}."
    if broken:
        return 1, f"The first layer to go non-finite is {broken[-1]}, in the backward pass."
    layer, peak = next((x for x in peaks if x[1] > 1e4), max(peaks, key=lambda x: x[1]))
    reach = f"whose output reaches {peak:.3g}"
    return 2, f"No layer is non-finite yet; the first to blow up is {layer}, {reach}."
