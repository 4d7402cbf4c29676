"""Recomputes live batch norms' running statistics, and reports how far they are from a batch's."""

from detbench.assembly.calibration import BatchSource, forward_passes
from detbench.console import log
from detbench.modeling.detector import GeneralizedRCNN
from detbench.norms.calibration import recompute_statistics, statistics_gaps
from detbench.norms.kinds import live_norms
from detbench.report.tables import table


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
