"""Fits a file's norm tensors to the model's norms, so that they compute what they did."""

import torch
from torch import Tensor, nn

from detbench.console import log
from detbench.errors import InputError
from detbench.norms.kinds import BATCH_NORM_FIELDS, eps_of
from detbench.weights.record import Weights, batch_norms

_FIELDS = (*BATCH_NORM_FIELDS, "num_batches_tracked")


def adapt_norms(
    model: nn.Module, weights: Weights, *, check: bool
) -> tuple[dict[str, Tensor], set[str]]:
    """Give the file's norm tensors the names and the epsilon of the model's norms.

    Args:
        check: if False, a norm of another kind than the file's only gets a warning.

    Returns:
        All of the file's tensors, and the names of the model's tensors that the file may lack.
    """
    tensors = dict(weights.tensors)
    modules = dict(model.named_modules())
    model_state = model.state_dict()
    optional: set[str] = set()
    mismatched: list[str] = []
    for layer in _norm_layers(weights):
        if layer not in modules:
            continue
        file_fields = _pop_fields(tensors, layer)
        model_names = [name for name in model_state if name.startswith(f"{layer}.")]
        batch_norm = _find_batch_norm(model_names)
        target = batch_norm or layer

        has_weight = f"{target}.weight" in model_state
        same_kind = (batch_norm is not None) == ("running_var" in file_fields)
        if not (has_weight and same_kind):
            mismatched.append(layer)
            optional.update(model_names)
        elif batch_norm is not None:
            model_eps = eps_of(modules[batch_norm])
            file_eps = weights.norm_eps.get(layer, model_eps)
            _change_eps(file_fields, old_eps=file_eps, new_eps=model_eps)
            file_fields.setdefault("num_batches_tracked", torch.tensor(0))

        for field, tensor in file_fields.items():
            if f"{target}.{field}" in model_state:
                tensors[f"{target}.{field}"] = tensor
        # A user's norm may have further tensors, which no pretrained file can supply.
        optional.update(name for name in model_names if not name.endswith(_FIELDS))

    if mismatched:
        message = _mismatch_message(weights, mismatched, type(modules[mismatched[0]]).__name__)
        if check:
            raise InputError(f"{message} MODEL.WEIGHT_CHECK False loads the rest regardless.")
        log.warning(message)
    return tensors, optional


def _norm_layers(weights: Weights) -> list[str]:
    """Return the file's norms, which are the layers whose weight is a vector."""
    return [
        name.removesuffix(".weight")
        for name, tensor in weights.tensors.items()
        if name.endswith(".weight") and tensor.dim() == 1
    ]


def _pop_fields(tensors: dict[str, Tensor], layer: str) -> dict[str, Tensor]:
    """Remove a norm's tensors from `tensors`, and return them by the last part of their name."""
    return {
        field: tensors.pop(f"{layer}.{field}") for field in _FIELDS if f"{layer}.{field}" in tensors
    }


def _find_batch_norm(tensor_names: list[str]) -> str | None:
    """Return the module that holds a norm's statistics. In a user's norm it may be a child."""
    for name in tensor_names:
        if name.endswith(".running_var"):
            return name.removesuffix(".running_var")
    return None


def _change_eps(fields: dict[str, Tensor], *, old_eps: float, new_eps: float) -> None:
    """Adjust a batch norm's tensors so that weight / sqrt(variance + eps) stays as it was.

    The variance absorbs the change. Where it would become negative, the weight takes the rest.
    """
    if old_eps == new_eps:
        return
    total = fields["running_var"].double() + old_eps
    fields["running_var"] = (total - new_eps).clamp(min=0).float()
    clamped = (total > 0) & (total < new_eps)
    correction = torch.where(clamped, (new_eps / total).sqrt(), 1).float()
    fields["weight"] = fields["weight"] * correction


def _mismatch_message(weights: Weights, layers: list[str], model_norm: str) -> str:
    location = f"{len(layers)} layers, first {layers[0]}"
    if layers[0] in batch_norms(weights.tensors):
        return (
            f"{weights.source} was trained with batch norm, but the model has {model_norm} there "
            f"({location}). That norm lacks its statistics, or its weight and bias, so it cannot "
            "compute the same. Training converts the weights, if MODEL.RECALIBRATE_NORMS is on and "
            "the norm has a weight and a bias. Or keep FrozenBN, BN or SyncBN there; or use "
            "weights trained with this norm, such as catalog://ImageNetPretrained/MSRA/R-50-GN for "
            'GroupNorm; or train from scratch with MODEL.WEIGHT "".'
        )
    return (
        f"{weights.source} was trained with a norm that keeps no statistics, such as "
        f"GroupNorm, but the model has {model_norm} there ({location}). Set that part's NORM_FUNC "
        "to the file's norm, or use batch-norm weights. Training converts GroupNorm's, if "
        "MODEL.RECALIBRATE_NORMS is on."
    )
