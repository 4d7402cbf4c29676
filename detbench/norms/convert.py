"""Swaps the batch norms of any model for another kind."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchvision.ops import FrozenBatchNorm2d

from detbench.errors import InputError, some
from detbench.norms.apex import ApexAdapter
from detbench.norms.batch import DATA_PARALLEL, BatchNorm
from detbench.norms.calibration import recalibrate
from detbench.norms.frozen import FrozenBatchNorm
from detbench.norms.kinds import has_statistics, is_folded, is_synchronised
from detbench.norms.registry import NORM_FUNC

_FROZEN = (FrozenBatchNorm, FrozenBatchNorm2d)
_TORCH_CLASSES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_PLAIN_FORWARDS = {
    x.forward for x in (*_FROZEN, _BatchNorm, nn.SyncBatchNorm, BatchNorm, ApexAdapter)
}


def convert_norms(model: nn.Module, name: str, batches: Iterable[Any] = ()) -> nn.Module:
    """Replace each batch norm in a model by `NORM_FUNC[name]`, in place, and return the model.

    Device, dtype, mode, eps, momentum and state are kept. Between live norms so are the Parameter
    objects, and an existing optimizer stays valid. If the model is itself a norm, use the result.

    Args:
        batches: inputs for `model(batch)`, on which frozen layers that become live are
            recalibrated. Folded layers, which have no statistics, are refused without them.
    """
    factory, inputs = NORM_FUNC.lookup(name, key="The norm to convert to"), list(batches)
    sample = factory(32)
    if not has_statistics(sample):
        raise InputError(
            f"{name} keeps no batch statistics, so no choice of its weights computes what a batch "
            "norm did. Build the model with it, and use weights that were trained with it."
        )
    if is_synchronised(sample) and any(isinstance(x, nn.DataParallel) for x in model.modules()):
        raise InputError(DATA_PARALLEL)
    old = {path: x for path, x in model.named_modules() if isinstance(x, (_BatchNorm, *_FROZEN))}
    freezing = not isinstance(sample.weight, nn.Parameter)
    thawed = [path for path, x in old.items() if isinstance(x, _FROZEN) and not freezing]
    _check_convertible(old, [] if inputs else thawed, freezing)

    new = {layer: _converted(layer, name, _trains(model, path)) for path, layer in old.items()}
    for path, layer in list(model.named_modules(remove_duplicate=False)):
        if path and layer in new:
            model.set_submodule(path, new[layer])
    model = new.get(model, model)
    if inputs and thawed:
        recalibrate(
            model, {path: new[old[path]] for path in thawed}, lambda: [model(x) for x in inputs]
        )
    return model


def _check_convertible(layers: dict[str, Any], uncalibrated: list[str], freezing: bool) -> None:
    for path, layer in layers.items():
        if type(layer).forward not in _PLAIN_FORWARDS:
            raise InputError(
                f"{path} is a {type(layer).__name__}, whose own forward() may do more than "
                "normalise, and would be lost. Replace that layer yourself first."
            )
        if freezing and not has_statistics(layer):
            raise InputError(f"{path} tracks no running statistics, so there are none to freeze.")
    if folded := [path for path in uncalibrated if is_folded(layers[path].state_dict())]:
        raise InputError(
            f"{some(folded, 3)} hold folded statistics: a scale and a shift only. As live batch "
            "norms they would rescale every layer, and training would diverge. Pass a few inputs "
            "as `batches`, and they are recalibrated."
        )


def _trains(model: nn.Module, path: str) -> bool:
    """A frozen norm amid frozen layers stays untrained."""
    siblings = list(model.get_submodule(path.rpartition(".")[0]).parameters())
    return not siblings or any(x.requires_grad for x in siblings)


def _converted(old: Any, name: str, trains: bool) -> nn.Module:
    # Going back to BN restores torch's own class, which exporters and fusers look for.
    origin = type(old) if type(old) in _TORCH_CLASSES else vars(old).get("converted_from")
    channels = len(old.running_var) if has_statistics(old) else old.num_features
    new: Any = origin(channels) if name == "BN" and origin else NORM_FUNC[name](channels)
    if has_statistics(old):
        new.to(old.running_var.device, old.running_var.dtype)
    for field in ("eps", "momentum", "affine", "track_running_stats"):
        if hasattr(old, field):
            setattr(new, field, getattr(old, field))
    for field in ("weight", "bias"):
        value = getattr(old, field)
        if not isinstance(getattr(new, field), nn.Parameter):
            value = getattr(new, field) if value is None else value.detach()
        elif isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
            value = nn.Parameter(value, trains)
        setattr(new, field, value)
    for field in ("running_mean", "running_var", "num_batches_tracked"):
        if hasattr(old, field) and hasattr(new, field):
            setattr(new, field, getattr(old, field))
    vars(new)["converted_from"] = origin
    return new.train(old.training)
