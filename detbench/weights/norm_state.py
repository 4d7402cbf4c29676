"""Fits a file's norm tensors to the model's norms, so that they compute what they did."""

import torch
from torch import Tensor, nn

from detbench.console import log
from detbench.errors import InputError
from detbench.weights.record import Weights, batch_norms

_FIELDS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def adapt_norms(
    model: nn.Module, weights: Weights, *, check: bool
) -> tuple[dict[str, Tensor], set[str]]:
    """Return the file's tensors for this model, and the model's that it need not have."""
    tensors, modules, state = dict(weights.tensors), dict(model.named_modules()), model.state_dict()
    optional: set[str] = set()
    misfits: list[str] = []
    for layer in _norm_layers(weights):
        if layer not in modules:
            continue
        stored = {x: tensors.pop(f"{layer}.{x}") for x in _FIELDS if f"{layer}.{x}" in tensors}
        own = [name for name in state if name.startswith(f"{layer}.")]
        # A user's norm may keep its batch norm in a child.
        holder = next((x.rpartition(".")[0] for x in own if x.endswith(".running_var")), None)
        homeless = f"{holder or layer}.weight" not in state
        if homeless or (holder is not None) != ("running_var" in stored):
            misfits.append(layer)
            optional.update(own)
        elif holder is not None:
            eps = getattr(modules[holder], "eps", 1e-5)
            _move_eps(stored, weights.norm_eps.get(layer, eps), eps)
            stored.setdefault("num_batches_tracked", torch.tensor(0))
        named = {f"{holder or layer}.{field}": value for field, value in stored.items()}
        tensors |= {name: value for name, value in named.items() if name in state}
        optional.update(name for name in own if not name.endswith(_FIELDS))
    if misfits:
        _report_misfit(weights, misfits, type(modules[misfits[0]]).__name__, check)
    return tensors, optional


def _norm_layers(weights: Weights) -> list[str]:
    """A norm is a layer whose weight is a vector."""
    vectors = (name for name, tensor in weights.tensors.items() if tensor.dim() == 1)
    return [name.removesuffix(".weight") for name in vectors if name.endswith(".weight")]


def _move_eps(stored: dict[str, Tensor], old: float, new: float) -> None:
    """Keep weight / sqrt(variance + eps) as it was. A variance below eps changes the weight."""
    if old != new:
        total = stored["running_var"].double() + old
        stored["running_var"] = (total - new).clamp(min=0).float()
        tiny = (total > 0) & (total < new)
        stored["weight"] = stored["weight"] * torch.where(tiny, (new / total).sqrt(), 1).float()


def _report_misfit(weights: Weights, layers: list[str], norm: str, check: bool) -> None:
    where = f"{len(layers)} layers, first {layers[0]}"
    if layers[0] in batch_norms(weights.tensors):
        message = (
            f"{weights.source} was trained with batch norm, but the model has {norm} there "
            f"({where}). That norm lacks its statistics, or its weight and bias, so it cannot "
            "compute the same. Keep FrozenBN, BN or SyncBN there; or use weights trained with "
            "this norm, such as catalog://ImageNetPretrained/MSRA/R-50-GN for GroupNorm; or train "
            'from scratch with MODEL.WEIGHT "".'
        )
    else:
        message = (
            f"{weights.source} was trained with a norm that keeps no statistics, such as "
            f"GroupNorm, but the model has {norm} there ({where}). Set that part's NORM_FUNC to "
            "the file's norm, or use batch-norm weights."
        )
    if check:
        raise InputError(f"{message} MODEL.WEIGHT_CHECK False loads the rest regardless.")
    log.warning(message)
