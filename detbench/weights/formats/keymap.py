"""Renames a foreign format's tensors by explicit rules."""

import re
from collections.abc import Callable, Sequence

from torch import Tensor

# A pattern for the whole name, and ours: a template, or a function of the match.
Rule = tuple[str, str | Callable[[re.Match[str]], str]]


def rename(
    tensors: dict[str, Tensor], rules: Sequence[Rule]
) -> tuple[dict[str, Tensor], list[str]]:
    """Return the tensors that a rule names, the first that fits, and the names that none fits."""
    renamed, unused = {}, []
    for name, tensor in tensors.items():
        for pattern, ours in rules:
            if match := re.fullmatch(pattern, name):
                renamed[ours(match) if callable(ours) else match.expand(ours)] = tensor
                break
        else:
            unused.append(name)
    return renamed, unused
