"""Compares a device with the CPU, on the main operators of a detector.

Whole models are not compared, since a near tie between two proposals changes all that follows.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from detbench.errors import first_line
from detbench.modeling.sampler import Sampler, random_keys

_TOLERANCE = 1e-3  # as a share of a result's largest value
_CHANNELS = 16
_SIDE = 24  # of a feature map
_BOXES = 512  # as many as a box head samples; with a few, a wrong ROIAlign can look right


class _Inputs:
    """Draws the same values for every device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device)

    def integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self._generator).to(self._device)

    def features(self) -> Tensor:
        return self.normal(2, _CHANNELS, _SIDE, _SIDE)

    def boxes(self) -> Tensor:
        """Return boxes with whole corners, whose IoUs every device rounds alike."""
        corner = self.integers(_SIDE // 2, _BOXES, 2)
        return torch.cat([corner, corner + 1 + self.integers(_SIDE // 2, _BOXES, 2)], 1).float()

    def differentiate(self, function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
        """Return a function's output, and the gradients of a random projection of it."""
        output = function(*(tensor.requires_grad_() for tensor in inputs))
        return [output, *torch.autograd.grad(output, inputs, self.normal(*output.shape))]


def _convolution(draw: _Inputs) -> list[Tensor]:
    def layers(x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        halved = F.conv2d(x, kernel, bias, stride=2, padding=1)
        # As in the RPN's head, the gradient arrives with its channels last.
        return F.conv_transpose2d(halved, kernel, stride=2).permute(0, 2, 3, 1)

    kernel = draw.normal(_CHANNELS, _CHANNELS, 3, 3)
    return draw.differentiate(layers, draw.features(), kernel, draw.normal(_CHANNELS))


def _normalisation(draw: _Inputs) -> list[Tensor]:
    def layers(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        by_batch = F.batch_norm(x, None, None, scale, shift, training=True)
        return (by_batch + F.group_norm(x, 4, scale, shift)).permute(0, 2, 3, 1)

    scale, shift = draw.normal(_CHANNELS), draw.normal(_CHANNELS)
    return draw.differentiate(layers, draw.features(), scale, shift)


def _resampling(draw: _Inputs) -> list[Tensor]:
    def layers(x: Tensor) -> Tensor:
        x = F.max_pool2d(x.relu(), 3, stride=2, padding=1)
        modes = ("nearest", "bilinear", "bicubic")
        return torch.cat([F.interpolate(x, scale_factor=2.0, mode=mode) for mode in modes])

    return draw.differentiate(layers, draw.features())


def _attention(draw: _Inputs) -> list[Tensor]:
    def layers(tokens: Tensor, weight: Tensor) -> Tensor:
        tokens = F.layer_norm(F.gelu(F.linear(tokens, weight)), [_SIDE])
        return F.scaled_dot_product_attention(tokens, tokens, tokens)

    return draw.differentiate(layers, draw.features(), draw.normal(_SIDE, _SIDE))


def _roi_align(draw: _Inputs) -> list[Tensor]:
    rois = torch.cat([draw.integers(2, _BOXES, 1).float(), draw.boxes()], 1)
    pool = partial(torchvision.ops.roi_align, boxes=rois, output_size=7, sampling_ratio=2)
    return draw.differentiate(pool, draw.features())


def _no_rois(draw: _Inputs) -> list[Tensor]:
    """Choose boxes and run a head, as on an image in which nothing is found."""

    def layers(x: Tensor, kernel: Tensor, weight: Tensor) -> Tensor:
        (rows,) = (draw.normal(_BOXES) > math.inf).nonzero(as_tuple=True)
        boxes = draw.boxes()[rows].flip(1).clamp(min=0)
        order = torchvision.ops.nms(boxes, boxes[:, 0], 0.5).argsort()
        rois = F.pad(torch.cat([boxes, boxes]).index_select(0, order), (1, 0))
        pooled = torchvision.ops.roi_align(x, rois, output_size=7, sampling_ratio=2)
        hidden = F.group_norm(F.conv2d(pooled, kernel), 4).relu()
        maps = F.interpolate(hidden, scale_factor=2.0, mode="bilinear")
        logits = F.linear(maps.permute(0, 2, 3, 1).flatten(0, 2), weight, weight[0])
        return logits.sigmoid().log_softmax(1).sum()

    kernel = draw.normal(_CHANNELS, _CHANNELS, 3, 3)
    return draw.differentiate(layers, draw.features(), kernel, draw.normal(_CHANNELS, _CHANNELS))


def _indexing_and_losses(draw: _Inputs) -> list[Tensor]:
    """Read rows several times each, so that their gradients must be added up."""

    def losses(table: Tensor) -> Tensor:
        index = draw.integers(_SIDE**2, _BOXES)
        (chosen,) = (index % 3 > 0).nonzero(as_tuple=True)
        rows = table[index // _SIDE] + table.index_select(0, index % _SIDE)
        rows = rows.gather(0, chosen[:, None].expand(-1, _CHANNELS))
        targets = draw.normal(*rows.shape)
        terms = [
            F.cross_entropy(rows, targets.argsort(1)[:, 0]),
            F.smooth_l1_loss(rows, targets),
            F.binary_cross_entropy_with_logits(rows, targets.sigmoid()),
        ]
        return torch.stack(terms)

    return draw.differentiate(losses, draw.normal(_SIDE, _CHANNELS))


def _nms(draw: _Inputs) -> list[Tensor]:
    return [torchvision.ops.nms(draw.boxes(), draw.normal(_BOXES), 0.5)]


def _sampling(draw: _Inputs) -> list[Tensor]:
    ids = draw.integers(2**31, 1, 8 * _BOXES)
    keys = random_keys(draw.integers(2**62, 2), ids)
    positive = draw.normal(*keys.shape) > 1
    return [keys, *Sampler(_BOXES, positive_fraction=0.25)(keys, positive, ~positive)]


def _optimizers(draw: _Inputs) -> list[Tensor]:
    """Take a step with scaled gradients, and skip one, as `Solver` does."""
    weights = []
    for make_optimizer in (partial(torch.optim.SGD, momentum=0.9), torch.optim.AdamW):
        weight = draw.normal(_CHANNELS, _CHANNELS)
        optimizer = make_optimizer([weight], lr=0.1, fused=True)
        for skips in (False, True):
            weight.grad = draw.normal(*weight.shape)
            found_inf = weight.new_full((), skips)
            vars(optimizer).update(found_inf=found_inf, grad_scale=weight.new_full((), 4))
            optimizer.step()
        weights.append(weight)
    return weights


_TRIALS = {
    "convolution": _convolution,
    "normalisation": _normalisation,
    "resampling": _resampling,
    "attention": _attention,
    "ROIAlign": _roi_align,
    "a head without RoIs": _no_rois,
    "NMS": _nms,
    "indexing or a loss": _indexing_and_losses,
    "sampling": _sampling,
    "the optimizer": _optimizers,
}


def failed_trial(device: torch.device) -> str | None:
    """Describe the first trial that fails on the device, or that differs from the CPU."""
    for name, trial in _TRIALS.items():
        with torch.inference_mode(False), torch.enable_grad():
            expected = trial(_Inputs(torch.device("cpu")))
            try:
                found = [tensor.cpu() for tensor in trial(_Inputs(device))]
            except Exception as error:  # Drivers and kernels fail in many ways.
                return f"{name} fails ({first_line(error)})"
        if not all(map(_agree, found, expected)):
            return f"{name} differs from the CPU's"
    return None


def _agree(found: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    return bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max())
