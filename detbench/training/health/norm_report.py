"""Tells the user what each part's norm will do, before and while it does it."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from detbench import distributed
from detbench.console import log
from detbench.errors import TrainingError, some
from detbench.modeling.components import components_of
from detbench.modeling.detector import GeneralizedRCNN
from detbench.norms.apex import ApexAdapter
from detbench.norms.frozen import FrozenBatchNorm
from detbench.norms.kinds import has_statistics, is_live, is_synchronised
from detbench.norms.registry import NORM_FUNC
from detbench.report.tables import table

_ENOUGH_IMAGES = 8


def report_norms(model: GeneralizedRCNN, images_per_pass: int) -> None:
    """Log each part's norm, given how many images one rank runs at a time."""
    rows, starved = [["part", "norm", "trains", "normalises over"]], {}
    everyones = images_per_pass * distributed.world_size()
    for name, norms, part in ((x.name, x.norms, x.module) for x in components_of(model)):
        layers = [inner for norm in norms[:1] for inner in norm.modules()]
        images = everyones if any(map(is_synchronised, layers)) else images_per_pass
        if any(map(is_live, layers)):
            over = f"{'the RoIs of ' * name.endswith('head')}{images} image{'s' * (images > 1)}"
            if images < _ENOUGH_IMAGES and not name.endswith("head"):
                starved[name] = images
        elif any(map(has_statistics, layers)):
            over = "fixed statistics"
        else:
            over = "each by itself" if layers else "-"
        norm = _name(norms[0]) if norms else "none"
        rows.append([name, norm, "yes" if _trains(part) else "no", over])
    log.info(f"Norms:\n{table(rows, left=4)}")
    if starved:
        fewest = min(starved.values())
        cure = "Use SyncBN" if fewest < everyones else "Run more images at a time"
        log.warning(
            f"Batch norm in {some(starved, 6)} normalises over too few images ({fewest}); under "
            f"{_ENOUGH_IMAGES}, its statistics are noisy. {cure}, or use FrozenBN or GroupNorm."
        )


def warn_of_blank_parts(model: GeneralizedRCNN, loaded: list[str]) -> dict[str, str]:
    """Warn where something is frozen at its random start, and return the warning."""
    pretrained = {model.get_submodule(name.rpartition(".")[0]) for name in loaded}
    blank = [
        name
        for name, part in (x[:2] for x in components_of(model))
        if pretrained.isdisjoint(part.modules())
        and (not _trains(part) or any(isinstance(x, FrozenBatchNorm) for x in part.modules()))
    ]
    if not blank:
        return {}
    warning = (
        f"No weights were loaded into {some(blank, 8)}. There, FrozenBN normalises nothing, and a "
        "frozen stage stays random. From scratch, use GroupNorm or SyncBN, and "
        "MODEL.BACKBONE.FREEZE_CONV_BODY_AT 0."
    )
    log.warning(warning)
    return {"blank": warning}


def _trains(part: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in part.parameters())


def _name(norm: nn.Module) -> str:
    registered = (name for name, factory in NORM_FUNC.items() if factory is type(norm))
    return next(registered, "ApexSyncBN" if isinstance(norm, ApexAdapter) else type(norm).__name__)


def check_synchronisation(model: nn.Module, device: torch.device) -> None:
    """Show on this run's own ranks that SyncBN equals batch norm on their joined batch."""
    layer = next((x for x in model.modules() if is_live(x) and is_synchronised(x)), None)
    if layer is None or distributed.world_size() == 1:
        return
    probe, ranks = copy.deepcopy(layer), distributed.world_size()
    shape = ranks, 2, len(probe.get_buffer("running_var")), 3, 3
    joined = torch.randn(shape, generator=torch.Generator().manual_seed(0)).cumsum(0).to(device)
    with torch.no_grad():
        weight, bias, eps = (getattr(probe, name) for name in ("weight", "bias", "eps"))
        expected = F.batch_norm(joined.flatten(0, 1), None, None, weight, bias, True, eps=eps)
        rank = distributed.rank()
        error = (probe(joined[rank]) - expected.view(shape)[rank]).abs().max()
    worst = max(distributed.gather((error / expected.abs().max().clamp(min=1e-6)).item()))
    if not worst < 1e-3:
        raise TrainingError(
            f"{_name(layer)} does not synchronise: it is {worst:.1e} from batch norm on the joined "
            "batch. Use the built-in SyncBN."
        )
    log.info(
        f"{_name(layer)} on {ranks} ranks equals batch norm on their joined batch, to {worst:.0e}"
    )


def report_gaps(gaps: dict[str, float]) -> None:
    if gaps:
        worst = max(gaps, key=lambda name: gaps[name])
        rows = [[name, f"{gap:.3f}"] for name, gap in gaps.items()]
        log.info(
            f"Gap between batch and running statistics:\n{table(rows)}", extra={"file_only": True}
        )
        log.info(
            f"Running statistics are up to {gaps[worst]:.2f} standard deviations from one batch's, "
            f"in {worst}; log.txt has every layer's"
        )
