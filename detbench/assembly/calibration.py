"""Runs training batches through the model for the sake of its batch norms."""

from collections.abc import Callable, Iterable

from torch import nn

from detbench.config.node import Config
from detbench.console import log
from detbench.errors import InputError
from detbench.modeling.detector import GeneralizedRCNN
from detbench.norms.calibration import recalibrate, recompute_statistics, statistics_gaps
from detbench.norms.kinds import live_norms
from detbench.structures import Batch
from detbench.training.health.norm_report import report_gaps
from detbench.weights.placement import relocate_tensors
from detbench.weights.record import Weights

Batches = Callable[[int], Iterable[Batch]]
"""Yields this rank's share of so many training batches."""

_CALIBRATION_BATCHES = 8


def uncalibrated_layers(model: nn.Module, weights: Weights) -> dict[str, nn.Module]:
    """Return the live batch norms that the weights fill with frozen or folded ones."""
    stale = tuple(f"{layer}." for layer in relocate_tensors(weights, model).uncalibrated_norms())
    return {name: x for name, x in live_norms(model).items() if f"{name}.".startswith(stale)}


def calibrate(
    cfg: Config, model: GeneralizedRCNN, weights: Weights, batches: Batches
) -> dict[str, str]:
    """Make new weights fit for live batch norm, or refuse. Return the warning, if told not to."""
    layers = uncalibrated_layers(model, weights)
    if not layers:
        return {}
    terms = (getattr(x, name, None) for x in layers.values() for name in ("weight", "bias"))
    affine = all(term is not None for term in terms)
    if cfg.MODEL.RECALIBRATE_NORMS and affine:
        recalibrate(model, layers, _passes(model, layers, batches(_CALIBRATION_BATCHES)))
        log.info(
            f"Recalibrated {len(layers)} frozen or folded norms for live batch norm, on "
            f"{_CALIBRATION_BATCHES} training batches; the network computes what it did"
        )
        return {}
    cure = "Turn MODEL.RECALIBRATE_NORMS on" if affine else "Give the norm a weight and a bias"
    message = (
        f"{weights.source} has folded statistics, or frozen ones, in {len(layers)} layers that are "
        "live batch norms here: it holds their scale and shift, but not the mean and variance of "
        "their input. Live batch norm would rescale each of them, which ends in NaN, or in AP 0 "
        f"under gradient clipping. {cure}, or keep FrozenBN, or use weights with statistics, such "
        "as torchvision://resnet50."
    )
    if cfg.MODEL.WEIGHT_CHECK:
        raise InputError(f"{message} MODEL.WEIGHT_CHECK False trains regardless.")
    log.warning(message)
    return {"folded": message}


def settle_statistics(cfg: Config, model: GeneralizedRCNN, batches: Batches) -> None:
    """Before an evaluation or the final save: apply precise BN if set, and log the gaps."""
    layers, count = live_norms(model), cfg.MODEL.BATCH_NORM.PRECISE_BATCHES
    if layers and count:
        recompute_statistics(model, layers, _passes(model, layers, batches(count)))
        log.info(f"Recomputed the statistics of {len(layers)} batch norms on {count} batches")
    if layers:
        report_gaps(statistics_gaps(model, layers, _passes(model, layers, batches(1))))


def _passes(
    model: GeneralizedRCNN, layers: Iterable[str], batches: Iterable[Batch]
) -> Callable[[], None]:
    """Return forward passes in fp32, which go no further than the layers are."""
    heads = not all(name.startswith("backbone.") for name in layers)

    def run() -> None:
        for loaded in batches:
            batch = loaded.to(model.device)
            model(batch) if heads else model.features(batch.images, batch.sizes)

    return run
