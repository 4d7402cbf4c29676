"""Swaps the batch norms of any model for another kind."""

from collections.abc import Callable, Iterable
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


def convert_norms(
    model: nn.Module, name: str, batches: Iterable[Any] | Callable[[], object] | None = None
) -> nn.Module:
    """Replace each batch norm in a model by `NORM_FUNC[name]`, in place, and return the model.

    Device, dtype, mode, eps, momentum and state are kept. Between live norms so are the Parameter
    objects, and an existing optimizer stays valid. If the model is itself a norm, use the result.

    Args:
        batches: inputs for `model(batch)`, or a function that runs the model, on which frozen and
            folded layers are recalibrated to become live. Folded ones are refused without it.
            In a process group, all ranks must then call this together.
    """
    sample = NORM_FUNC.lookup(name, key="The norm to convert to")(32)
    if not has_statistics(sample):
        raise InputError(
            f"{name} has no batch statistics of its own, so it cannot take over a batch norm's "
            "state. Build the model with it, and use weights that were trained with it."
        )
    if is_synchronised(sample) and any(isinstance(x, nn.DataParallel) for x in model.modules()):
        raise InputError(DATA_PARALLEL)
    freezing = not isinstance(sample.weight, nn.Parameter)
    modules = model.named_modules()
    found = {path: x for path, x in modules if isinstance(x, _BatchNorm) or _only_buffers(x)}
    old = {path: _understood(path, layer, freezing) for path, layer in found.items()}
    folded = [] if freezing else [path for path, x in old.items() if is_folded(x.state_dict())]
    if folded and batches is None:
        raise InputError(
            f"{some(folded, 3)} hold folded statistics: a scale and a shift only. As live batch "
            "norms they would rescale every layer, and training would diverge. Pass a few inputs "
            "as `batches`, and they are recalibrated."
        )

    new = {path: _converted(layer, name, _trains(model, path)) for path, layer in old.items()}
    converted = _swap(model, {found[path]: new[path] for path in found})
    stale = {path: new[path] for path, x in old.items() if path in folded or isinstance(x, _FROZEN)}
    if batches is not None and stale and not freezing:
        try:
            run = batches if callable(batches) else lambda: list(map(converted, batches))
            recalibrate(converted, stale, run)
        except BaseException:
            _swap(converted, {new[path]: found[path] for path in found})
            raise
    return converted


def _swap(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> nn.Module:
    for path, layer in list(model.named_modules(remove_duplicate=False)):
        if path and layer in replacements:
            model.set_submodule(path, replacements[layer])
    return replacements.get(model, model)


def _only_buffers(module: nn.Module) -> bool:
    """Every detection library has a frozen batch norm of its own, with these four buffers."""
    names = {name for name, _ in module.named_buffers(recurse=False)}
    return names >= {"weight", "bias", "running_mean", "running_var"}


def _understood(path: str, layer: Any, freezing: bool) -> nn.Module:
    """Return a layer of a known class that computes what this one does, or refuse."""
    if freezing and not has_statistics(layer):
        raise InputError(f"{path} tracks no running statistics, so there are none to freeze.")
    if type(layer).forward in _PLAIN_FORWARDS:
        return layer
    if _only_buffers(layer):
        probe = layer.weight.new_tensor([-1, 0, 1]).expand(1, len(layer.weight), 1, 3)
        for eps in (getattr(layer, "eps", 1e-5), 0):
            known = FrozenBatchNorm(len(layer.weight), eps).to(layer.weight).train(layer.training)
            known.load_state_dict(layer.state_dict(), strict=False)
            if torch.allclose(known(probe), layer(probe), rtol=1e-4, atol=1e-5):
                if not eps:  # Live batch norm needs one, so it comes out of the variance.
                    known.eps, known.running_var = 1e-5, known.running_var - 1e-5
                return known
    raise InputError(
        f"{path} is a {type(layer).__name__}, whose own forward() may do more than normalise, and "
        "would be lost. Replace that layer yourself first."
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
