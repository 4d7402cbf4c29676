"""Compares the fast path with the plain one before training: losses, gradients and statistics."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from detbench.errors import Mismatch, some
from detbench.norms.state import buffers_kept
from detbench.runtime.device import random_state_kept
from detbench.structures import Batch
from detbench.training.losses import LossFunction, LossModule
from detbench.training.solver.groups import trainable_parameters


class Measurement(NamedTuple):
    """What a loss function did with one batch."""

    losses: dict[str, float]
    gradient_norms: dict[str, dict[str, float]]  # for each loss, by parameter
    updated_buffers: list[str]


class _Tolerance(NamedTuple):
    loss_share: float
    loss_offset: float
    gradient_factor: float
    baseline: str  # what is compared with, in a message's words


# bf16 replaces a few proposals in a hundred. A lost gradient must still fail.
_AGAINST_PLAIN = _Tolerance(
    loss_share=0.25, loss_offset=0.02, gradient_factor=3.0, baseline="on the plain path"
)
# A graph runs the very kernels that it recorded. One that reads a stale batch must fail, although
# an untrained model's losses are nearly the same on any.
_AGAINST_UNCAPTURED = _Tolerance(
    loss_share=0.01, loss_offset=1e-4, gradient_factor=1.05, baseline="without the graph"
)
# A parameter's gradient may vanish if it had less than this share of its component's norm.
_NEGLIGIBLE_SHARE = 1e-4
_NEGLIGIBLE_SHARE_IN_FPN = 0.5  # One replaced RoI can be all that a level of the FPN had.
_FP16_LOSS_SCALE = 256


class LossCheck:
    """The training step's `SelfCheck`."""

    def __init__(self, loss_module: LossModule) -> None:
        self._model = loss_module.model
        self._device = loss_module.device
        self._loss_scale = _FP16_LOSS_SCALE if loss_module.dtype == torch.float16 else 1

    def measure(self, function: LossFunction, inputs: Batch) -> Measurement:
        """Differentiate each loss by itself. No `.grad`, buffer or generator is left changed.

        In the sum of the losses, a path that the compiler has cut would hide behind the others.
        """
        result = Measurement({}, {}, [])
        buffers_before = {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        # Every measurement starts from the same state, so a plug-in's dropout drops the same.
        with buffers_kept(self._model), random_state_kept(self._device):
            terms = function(inputs)
            for index, name in enumerate(terms.names):
                if not name.startswith("loss_"):
                    continue
                if result.losses:  # The backward pass before has used up the forward pass.
                    terms = function(inputs)
                loss = terms.totals[index] / terms.counts[index].clamp(min=1)
                result.gradient_norms[name] = self._gradient_norms(loss)
                result.losses[name] = loss.item()
            for name, buffer in self._model.named_buffers():
                if not torch.equal(buffer, buffers_before[name]):
                    result.updated_buffers.append(name)
        return result

    def compare_with_reference(self, found: Measurement, expected: Measurement) -> None:
        _compare(found, expected, _AGAINST_PLAIN)

    def compare_replay(self, found: Measurement, expected: Measurement) -> None:
        _compare(found, expected, _AGAINST_UNCAPTURED)

    def _gradient_norms(self, loss: Tensor) -> dict[str, float]:
        parameters = trainable_parameters(self._model)
        gradients = torch.autograd.grad(
            loss * self._loss_scale, list(parameters.values()), materialize_grads=True
        )
        norms = torch.stack([gradient.float().norm() for gradient in gradients]) / self._loss_scale
        return dict(zip(parameters, norms.tolist(), strict=True))


def _compare(found: Measurement, expected: Measurement, tolerance: _Tolerance) -> None:
    baseline = tolerance.baseline
    for name, expected_loss in expected.losses.items():
        if not math.isfinite(expected_loss):
            raise Mismatch(f"{name} is {expected_loss} {baseline}, so nothing can be compared")
        loss = found.losses[name]
        allowed = tolerance.loss_share * abs(expected_loss) + tolerance.loss_offset
        if not abs(loss - expected_loss) <= allowed:  # NaN fails too.
            raise Mismatch(f"{name} is {loss:.4g}, but {expected_loss:.4g} {baseline}")
        _compare_gradients(
            name, found.gradient_norms[name], expected.gradient_norms[name], tolerance
        )
    stale = [name for name in expected.updated_buffers if name not in found.updated_buffers]
    if stale:
        raise Mismatch(f"{some(stale, 3)} is not updated, but is {baseline}")


def _compare_gradients(
    loss_name: str, found: dict[str, float], expected: dict[str, float], tolerance: _Tolerance
) -> None:
    factor = tolerance.gradient_factor
    for component, names in _by_component(expected).items():
        norm = math.hypot(*(found[name] for name in names))
        expected_norm = math.hypot(*(expected[name] for name in names))
        is_close = expected_norm / factor <= norm <= expected_norm * factor
        if math.isfinite(expected_norm) and not is_close:
            raise Mismatch(
                f"{loss_name} has the gradient norm {norm:.4g} in {component}, but "
                f"{expected_norm:.4g} {tolerance.baseline}"
            )
        share = _NEGLIGIBLE_SHARE_IN_FPN if component == "backbone.fpn" else _NEGLIGIBLE_SHARE
        negligible = expected_norm * share
        lost = [name for name in names if found[name] == 0 and expected[name] > negligible]
        if lost:
            raise Mismatch(
                f"{loss_name} gives no gradient to {some(lost, 3)}, but does {tolerance.baseline}"
            )


def _by_component(parameter_names: Iterable[str]) -> dict[str, list[str]]:
    """Group parameters by the first two parts of their names, such as `roi_heads.box`."""
    groups = defaultdict(list)
    for name in parameter_names:
        groups[".".join(name.split(".")[:2])].append(name)
    return groups
