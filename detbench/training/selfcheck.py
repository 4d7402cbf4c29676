"""What the fast way must show before it may train: the plain losses, gradients and statistics."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from detbench.errors import Mismatch, some
from detbench.norms.state import buffers_kept
from detbench.structures import Batch
from detbench.training.losses import Forward, LossModule
from detbench.training.solver.solver import trainable


class Measurement(NamedTuple):
    losses: dict[str, float]
    gradients: dict[str, dict[str, float]]  # for each loss, its norm in each parameter
    updated_buffers: list[str]


class _Tolerance(NamedTuple):
    loss_share: float
    loss_offset: float
    gradient_factor: float
    other: str  # what is compared with, in words


# bf16 replaces a few proposals in a hundred. A lost gradient must still fail.
_AGAINST_PLAIN = _Tolerance(0.25, 0.02, 3.0, "in the plain way")
# A graph runs the very kernels that it recorded. One that reads a stale batch must fail, although
# an untrained model's losses are nearly the same on any.
_AGAINST_UNCAPTURED = _Tolerance(0.01, 1e-4, 1.05, "without the graph")


class LossCheck:
    """The training step's `SelfCheck`."""

    def __init__(self, objective: LossModule) -> None:
        self._model = objective.model
        self._loss_scale = 256 if objective.dtype == torch.float16 else 1

    def measure(self, function: Forward, inputs: Batch) -> Measurement:
        """Differentiate each loss by itself. No `.grad`, buffer or generator is left changed.

        In the sum of the losses, a path that the compiler has cut would hide behind the others.
        """
        found = Measurement({}, {}, [])
        parameters = trainable(self._model)
        before = {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        # Every measurement starts from the same state, so a plug-in's dropout drops the same.
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with buffers_kept(self._model), torch.random.fork_rng(gpus):
            terms = function(inputs)
            for index, name in enumerate(terms.names):
                if not name.startswith("loss_"):
                    continue
                if found.losses:  # The backward pass before has used up the forward pass.
                    terms = function(inputs)
                loss = terms.totals[index] / terms.counts[index].clamp(min=1)
                gradients = torch.autograd.grad(
                    loss * self._loss_scale, list(parameters.values()), materialize_grads=True
                )
                norms = torch.stack([x.float().norm() for x in gradients]) / self._loss_scale
                found.losses[name] = loss.item()
                found.gradients[name] = dict(zip(parameters, norms.tolist(), strict=True))
            for name, buffer in self._model.named_buffers():
                if not torch.equal(buffer, before[name]):
                    found.updated_buffers.append(name)
        return found

    def compare_with_reference(self, found: Measurement, expected: Measurement) -> None:
        _compare(found, expected, _AGAINST_PLAIN)

    def compare_replay(self, found: Measurement, expected: Measurement) -> None:
        _compare(found, expected, _AGAINST_UNCAPTURED)


def _compare(found: Measurement, expected: Measurement, tolerance: _Tolerance) -> None:
    other = tolerance.other
    for loss, wanted in expected.losses.items():
        if not math.isfinite(wanted):
            raise Mismatch(f"{loss} is {wanted} {other}, so nothing can be compared")
        allowed = tolerance.loss_share * abs(wanted) + tolerance.loss_offset
        if not abs(found.losses[loss] - wanted) <= allowed:
            raise Mismatch(f"{loss} is {found.losses[loss]:.4g}, but {wanted:.4g} {other}")
        _compare_gradients(loss, found.gradients[loss], expected.gradients[loss], tolerance)
    if stale := [x for x in expected.updated_buffers if x not in found.updated_buffers]:
        raise Mismatch(f"{some(stale, 3)} is not updated, but is {other}")


def _compare_gradients(
    loss: str, found: dict[str, float], expected: dict[str, float], tolerance: _Tolerance
) -> None:
    factor = tolerance.gradient_factor
    for part, names in _by_part(expected).items():
        norm = math.hypot(*(found[name] for name in names))
        wanted = math.hypot(*(expected[name] for name in names))
        if math.isfinite(wanted) and not wanted / factor <= norm <= wanted * factor:
            raise Mismatch(
                f"{loss} has the gradient norm {norm:.4g} in {part}, but {wanted:.4g} "
                f"{tolerance.other}"
            )
        # One replaced RoI can be all that a level of the FPN had.
        noticeable = wanted * (0.5 if part == "backbone.fpn" else 1e-4)
        if lost := [name for name in names if found[name] == 0 and expected[name] > noticeable]:
            raise Mismatch(
                f"{loss} gives no gradient to {some(lost, 3)}, but does {tolerance.other}"
            )


def _by_part(names: Iterable[str]) -> dict[str, list[str]]:
    parts = defaultdict(list)
    for name in names:
        parts[".".join(name.split(".")[:2])].append(name)
    return parts
