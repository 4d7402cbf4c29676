"""Fits loaded weights to norms other than their own, by measuring training batches."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from detbench.assembly.swap.measure import as_in_the_file, fit_swaps
from detbench.assembly.swap.plan import Kind, Swap
from detbench.config.node import Config
from detbench.console import log
from detbench.errors import InputError, some
from detbench.modeling.detector import GeneralizedRCNN
from detbench.norms.calibration import recalibrate
from detbench.norms.kinds import live_norms
from detbench.norms.state import in_mode
from detbench.runtime.uploads import to_device
from detbench.structures import Batch
from detbench.weights.placement import relocate_tensors
from detbench.weights.record import Weights

BatchSource = Callable[[int], Iterable[Batch]]
"""Takes a number of training batches, and yields this rank's share of them."""

_CALIBRATION_BATCHES = 8
_KIND_NAMES = {
    Kind.NONE: "no norm",
    Kind.BATCH: "batch norm",
    Kind.PER_SAMPLE: "a norm without statistics",
}


@torch.no_grad()
def calibrate_swaps(model: GeneralizedRCNN, swaps: list[Swap], batches: BatchSource) -> None:
    """Fit the swapped norms to the data, and log what that has changed. Call on all ranks."""
    if not swaps:
        return
    *calibration, unseen = batches(_CALIBRATION_BATCHES + 1)
    unseen = to_device(unseen, model.device)
    layer_names = [swap.site.names.layer for swap in swaps]
    with in_mode(model, training=False):
        with as_in_the_file(model, swaps):
            old_features = _features(model, unseen)
            old_loss = _loss(model, unseen)
        fit_swaps(model, swaps, forward_passes(model, layer_names, calibration))
        distance = (_features(model, unseen) - old_features).norm() / old_features.norm()
        new_loss = _loss(model, unseen)

    changes = dict.fromkeys(
        f"from {_KIND_NAMES[x.old_kind]} to {_KIND_NAMES[x.new_kind]} in MODEL.{x.site.section}"
        for x in swaps
    )
    log.info(
        f"Converted {len(swaps)} layers {some(changes)}, on {_CALIBRATION_BATCHES} training "
        f"batches. On another batch, the backbone's features moved by {distance:.1%} of their "
        f"size, and the loss went from {old_loss:.3f} to {new_loss:.3f}"
    )


def _features(model: GeneralizedRCNN, batch: Batch) -> Tensor:
    levels = model.features(batch.images, batch.sizes, batch.body_features).levels
    return torch.cat([level.flatten() for level in levels])


def _loss(model: GeneralizedRCNN, batch: Batch) -> float:
    losses = [term for name, term in model(batch).items() if name.startswith("loss_")]
    return sum(float(term.total / term.count.clamp(min=1)) for term in losses)


def calibrate(
    cfg: Config, model: GeneralizedRCNN, weights: Weights, batches: BatchSource
) -> str | None:
    """Recalibrate the norms that need it, or refuse the weights. Call on all ranks.

    Returns:
        The warning that was logged, if `MODEL.WEIGHT_CHECK False` let uncalibrated norms pass.
    """
    layers = uncalibrated_layers(model, weights)
    if not layers:
        return None
    all_affine = all(map(_is_affine, layers.values()))
    if cfg.MODEL.RECALIBRATE_NORMS and all_affine:
        recalibrate(model, layers, forward_passes(model, layers, batches(_CALIBRATION_BATCHES)))
        log.info(
            f"Recalibrated {len(layers)} frozen or folded norms for live batch norm, on "
            f"{_CALIBRATION_BATCHES} training batches; the network computes what it did"
        )
        return None
    fix = "Turn MODEL.RECALIBRATE_NORMS on" if all_affine else "Give the norm a weight and a bias"
    message = (
        f"{weights.source} has folded statistics, or frozen ones, in {len(layers)} layers that are "
        "live batch norms here: it holds their scale and shift, but not the mean and variance of "
        "their input. Live batch norm would rescale each of them, which ends in NaN, or in AP 0 "
        f"under gradient clipping. {fix}, or keep FrozenBN, or use weights with statistics, such "
        "as torchvision://resnet50."
    )
    if cfg.MODEL.WEIGHT_CHECK:
        raise InputError(f"{message} MODEL.WEIGHT_CHECK False trains regardless.")
    log.warning(message)
    return message


def uncalibrated_layers(model: nn.Module, weights: Weights) -> dict[str, nn.Module]:
    """Return the live batch norms that the weights fill with frozen or folded ones."""
    uncalibrated = relocate_tensors(weights, model).uncalibrated_norms()
    # A user's norm may keep its batch norm in a child, so names are compared by their start.
    prefixes = tuple(f"{name}." for name in uncalibrated)
    layers = live_norms(model)
    return {name: layer for name, layer in layers.items() if f"{name}.".startswith(prefixes)}


def forward_passes(
    model: GeneralizedRCNN, layer_names: Iterable[str], batches: Iterable[Batch]
) -> Callable[[], None]:
    """Return a function that runs the batches in fp32, as far as is needed to reach the layers."""
    backbone_suffices = all(name.startswith("backbone.") for name in layer_names)

    def run() -> None:
        for batch in batches:
            batch = to_device(batch, model.device)
            if backbone_suffices:
                model.features(batch.images, batch.sizes, batch.body_features)
            else:
                model(batch)

    return run


def _is_affine(norm: nn.Module) -> bool:
    return all(getattr(norm, name, None) is not None for name in ("weight", "bias"))
