"""Fits swapped norms to training batches. In a process group, all ranks do so together."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from detbench.assembly.swap.convert import converted_tensors, describe
from detbench.assembly.swap.plan import Kind, Swap, set_bias
from detbench.modeling.detector import GeneralizedRCNN
from detbench.norms.batch import SyncBatchNorm
from detbench.norms.calibration import Moments, measure_inputs

_MomentsBySite = dict[str, Moments]  # under the name of the site's layer


class _Probe(nn.Module):
    """Passes its input on, so that `measure_inputs` can watch it."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.register_buffer("running_var", layer.weight.new_ones(len(layer.weight)))

    def forward(self, x: Tensor, valid: Tensor | None = None) -> Tensor:
        return x


class _OldSite(nn.Module):
    """Computes what a site did in the file, with a probe before and after its norm."""

    def __init__(self, model: GeneralizedRCNN, swap: Swap) -> None:
        super().__init__()
        site = swap.site
        self.caller = copy.deepcopy(model.get_submodule(site.caller))
        path_in_caller = site.names.layer.removeprefix(site.caller).lstrip(".")
        layer = self.caller.get_submodule(path_in_caller)
        set_bias(layer, present=True)
        layer.load_state_dict({"weight": swap.kernel, "bias": swap.bias})
        self.before = _Probe(layer)
        self.norm: nn.Module = copy.deepcopy(swap.old_norm) or nn.Identity()
        self.after = _Probe(layer)
        self.to(model.device).eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.after(self.norm(self.before(self.caller(x))))


@contextmanager
def as_in_the_file(model: GeneralizedRCNN, swaps: list[Swap]) -> Iterator[dict[str, _OldSite]]:
    """Make the model compute what the file's did. Yield its stand-ins, by the layer's name."""
    old_sites = {swap.site.names.layer: _OldSite(model, swap) for swap in swaps}
    replacements: dict[str, nn.Module] = {}
    for swap in swaps:
        layer, norm = swap.site.names
        replacements[swap.site.caller] = old_sites[layer]
        if norm is not None:
            replacements[norm] = _Probe(model.get_submodule(layer))
    with _replaced(model, replacements):
        yield old_sites


@torch.no_grad()
def fit_swaps(model: GeneralizedRCNN, swaps: list[Swap], run: Callable[[], None]) -> None:
    """Convert each site again, with the statistics of what `run` feeds it. Use in eval mode."""
    swaps = _once_each(model, swaps)
    with as_in_the_file(model, swaps) as old_sites:
        inputs, outputs = _measure_around_norms(old_sites, run)
        from_group_norm = [swap for swap in swaps if swap.old_kind is Kind.PER_SAMPLE]
        if from_group_norm:
            # Without GroupNorm, each layer gets other inputs. Errors in fixed statistics would grow
            # from layer to layer, so they are measured while live batch norms hold them in check.
            for swap in from_group_norm:
                name = swap.site.names.layer
                if name in outputs:
                    old_sites[name].norm = _live_batch_norm(swap, outputs[name])
            inputs, _ = _measure_around_norms(old_sites, run)

    for swap in swaps:
        name = swap.site.names.layer
        old = describe(swap, inputs.get(name), outputs.get(name))
        for tensor_name, value in converted_tensors(model, swap, old).items():
            path, _, field = tensor_name.rpartition(".")
            getattr(model.get_submodule(path), field).copy_(value)


def _once_each(model: GeneralizedRCNN, swaps: list[Swap]) -> list[Swap]:
    """Leave out the second name of a layer that two heads share."""
    return list({model.get_submodule(swap.site.names.layer): swap for swap in swaps}.values())


def _measure_around_norms(
    old_sites: Mapping[str, _OldSite], run: Callable[[], None]
) -> tuple[_MomentsBySite, _MomentsBySite]:
    before = {f"{name} in": site.before for name, site in old_sites.items()}
    after = {f"{name} out": site.after for name, site in old_sites.items()}
    measured = measure_inputs(before | after, run)
    reached = [name for name in old_sites if f"{name} in" in measured]
    inputs = {name: measured[f"{name} in"] for name in reached}
    outputs = {name: measured[f"{name} out"] for name in reached}
    return inputs, outputs


def _live_batch_norm(swap: Swap, outputs: Moments) -> nn.Module:
    """Return a batch norm whose output has these moments, with the old norm's signs."""
    assert swap.old_norm is not None
    norm = SyncBatchNorm(len(outputs.mean), track_running_stats=False)
    norm.weight.copy_(swap.old_norm.weight.sign() * outputs.var.cpu().sqrt())
    norm.bias.copy_(outputs.mean)
    return norm.to(outputs.mean.device)


@contextmanager
def _replaced(model: nn.Module, replacements: Mapping[str, nn.Module]) -> Iterator[None]:
    originals = {path: model.get_submodule(path) for path in replacements}
    try:
        for path, module in replacements.items():
            model.set_submodule(path, module)
        yield
    finally:
        for path, module in originals.items():
            model.set_submodule(path, module)
