"""Recomputes live batch norms' running statistics, freezes them, and reports on them."""

from detbench.assembly.calibration import BatchSource, forward_passes
from detbench.console import log
from detbench.modeling.detector import GeneralizedRCNN
from detbench.norms.calibration import recompute_statistics, statistics_gaps
from detbench.norms.kinds import live_norms
from detbench.report.tables import table

_BATCHES_BEFORE_FREEZING = 50


def last_live_step(model: GeneralizedRCNN, share: float, max_iter: int) -> int:
    """Return the last step in which batch norms use the batch's statistics."""
    return round(share * max_iter) if live_norms(model) else max_iter


def measure_and_freeze(model: GeneralizedRCNN, batches: BatchSource, count: int) -> None:
    """Freeze the statistics at those of `count` batches, or of a default number if that is 0."""
    update_precise_bn(model, batches, count or _BATCHES_BEFORE_FREEZING)
    freeze_statistics(model)


def freeze_statistics(model: GeneralizedRCNN) -> None:
    """Make the live batch norms use their running statistics. Their weights and biases train on."""
    layers = live_norms(model)
    for layer in layers.values():
        layer.eval()
    log.info(f"The statistics of {len(layers)} batch norms are frozen from here on")


def update_precise_bn(model: GeneralizedRCNN, batches: BatchSource, count: int) -> None:
    """Replace the running averages by the statistics of `count` batches. Call on all ranks."""
    layers = live_norms(model)
    if layers and count:
        recompute_statistics(model, layers, forward_passes(model, layers, batches(count)))
        log.info(f"Recomputed the statistics of {len(layers)} batch norms on {count} batches")


def log_bn_drift(model: GeneralizedRCNN, batches: BatchSource) -> None:
    """Log how far each layer's running statistics are from one batch's. Call on all ranks."""
    layers = live_norms(model)
    if not layers:
        return
    gaps = statistics_gaps(model, layers, forward_passes(model, layers, batches(1)))
    if not gaps:
        return
    rows = [[name, f"{gap:.3f}"] for name, gap in gaps.items()]
    log.info(f"Gap between batch and running statistics:\n{table(rows)}", extra={"file_only": True})
    worst = max(gaps, key=lambda name: gaps[name])
    log.info(
        f"Running statistics are up to {gaps[worst]:.2f} standard deviations from one batch's, "
        f"in {worst}; log.txt has every layer's"
    )
