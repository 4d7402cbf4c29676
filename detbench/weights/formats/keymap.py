"""Renames a foreign format's tensors by explicit rules.

detbench's names are maskrcnn-benchmark's. Those of a ResNet, after `backbone.body.`, are:

    stem.conv1, stem.bn1                  the stem
    layer1.0.conv1, layer1.0.bn1, ...     the first block of res2; layer4 is res5
    layer1.0.downsample.0, .downsample.1  the convolution and the norm of that block's shortcut
"""

import re
from collections.abc import Callable, Sequence

from torch import Tensor

from detbench.weights.record import BODY

Rule = tuple[str, str | Callable[[re.Match[str]], str]]
"""A pattern for a tensor's whole name, and its new name: a template, or a function of the match."""


def rename(
    tensors: dict[str, Tensor], rules: Sequence[Rule]
) -> tuple[dict[str, Tensor], list[str]]:
    """Rename each tensor by the first rule that matches its name.

    Returns:
        The renamed tensors, and the names that no rule matches.
    """
    renamed: dict[str, Tensor] = {}
    unused: list[str] = []
    for name, tensor in tensors.items():
        new_name = _new_name(name, rules)
        if new_name is None:
            unused.append(name)
        else:
            renamed[new_name] = tensor
    return renamed, unused


def resnet_block(layer: int, block: str) -> str:
    """Return the name of a residual block. Layers count from 1, and their blocks from 0."""
    return f"{BODY}layer{layer}.{block}"


def _new_name(name: str, rules: Sequence[Rule]) -> str | None:
    for pattern, replacement in rules:
        if match := re.fullmatch(pattern, name):
            return replacement(match) if callable(replacement) else match.expand(replacement)
    return None
