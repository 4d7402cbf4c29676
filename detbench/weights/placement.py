"""Moves a ResNet's tensors to where this model keeps them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from torch import nn

from detbench.weights.record import BODY, Weights

T = TypeVar("T")
_RES5 = "feature_extractor.head.layer4."


def relocate_tensors(weights: Weights, model: nn.Module) -> Weights:
    """A C4 model has res5 in its heads, and a deformable block has its 3x3 one level down."""
    modules = {name for name, _ in model.named_modules()}
    heads = [f"roi_heads.{x}.{_RES5}" for x in ("box", "mask")]
    # A head that shares res5 is listed once. One that the file has trained keeps its own.
    trained = [x for x in heads if any(name.startswith(x) for name in weights.tensors)]
    heads = [x for x in heads if x[:-1] in modules and x not in trained]
    has_res5 = f"{BODY}layer4" in modules or f"{BODY}layer3" not in modules

    def homes(name: str) -> list[str]:
        if name.startswith(f"{BODY}layer4.") and not has_res5:
            return [name.replace(f"{BODY}layer4.", head) for head in heads]
        layer = name.removesuffix(".weight")
        return [f"{layer}.conv.weight" if f"{layer}.offset" in modules else name]

    def moved(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
        return {home: value for name, value in pairs for home in homes(name)}

    return replace(
        weights,
        tensors=moved(weights.tensors.items()),
        unused=weights.unused + [name for name in weights.tensors if not homes(name)],
        norm_eps=moved(weights.norm_eps.items()),
        frozen_norms=[home for name in weights.frozen_norms for home in homes(name)],
    )
