"""Finds the state that a forward pass changes in Python, which a replayed graph would not."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn


class ChangedState(NamedTuple):
    """The dotted names of the attributes that changed."""

    rebound_tensors: list[str]  # as by `self.mean = 0.9 * self.mean + 0.1 * x.mean()`
    numbers: list[str]  # as by `self.calls += 1`


def changed_state(model: nn.Module, run: Callable[[], object]) -> ChangedState:
    """Watch a model while `run` does forward passes. Changes within a tensor do not count."""
    before = _attributes(model)
    # An alias keeps the old memory in use, so that no new tensor can take its address.
    aliases = {name: value.detach() for name, value in before.items() if isinstance(value, Tensor)}
    run()
    changed = ChangedState([], [])
    for name, value in _attributes(model).items():
        if name in aliases and isinstance(value, Tensor):
            if value is not before[name] or value.data_ptr() != aliases[name].data_ptr():
                changed.rebound_tensors.append(name)
        elif isinstance(value, int | float) and repr(value) != repr(before.get(name)):
            changed.numbers.append(name)
    return changed


def _attributes(model: nn.Module) -> dict[str, Any]:
    attributes = {}
    for prefix, module in model.named_modules():
        for name, value in (vars(module) | module._buffers | module._parameters).items():
            attributes[f"{prefix}.{name}".lstrip(".")] = value
    return attributes
