"""ResNets saved by Hugging Face's transformers, such as microsoft/resnet-50."""

import re

from detbench.weights.formats.base import WeightFile
from detbench.weights.formats.keymap import Rule, rename, resnet_block
from detbench.weights.formats.torchvision import RESNET_CONVENTIONS
from detbench.weights.record import BODY, Weights, default_norm_eps

_KINDS = {"convolution": "conv", "normalization": "bn"}
_SHORTCUT_LAYERS = {"convolution": "downsample.0", "normalization": "downsample.1"}

_BLOCK = r"(?:resnet\.)?encoder\.stages\.(?P<stage>\d)\.layers\.(?P<block>\d+)\."
_TENSOR = r"\.(?P<kind>convolution|normalization)\.(?P<field>\w+)"


def _block(match: re.Match[str]) -> str:
    return resnet_block(int(match["stage"]) + 1, match["block"])


def _stem_tensor(match: re.Match[str]) -> str:
    return f"{BODY}stem.{_KINDS[match['kind']]}1.{match['field']}"


def _block_tensor(match: re.Match[str]) -> str:
    number = int(match["index"]) + 1
    return f"{_block(match)}.{_KINDS[match['kind']]}{number}.{match['field']}"


def _shortcut_tensor(match: re.Match[str]) -> str:
    return f"{_block(match)}.{_SHORTCUT_LAYERS[match['kind']]}.{match['field']}"


_RULES: list[Rule] = [
    (r"(?:resnet\.)?embedder\.embedder" + _TENSOR, _stem_tensor),
    (_BLOCK + r"layer\.(?P<index>\d)" + _TENSOR, _block_tensor),
    (_BLOCK + "shortcut" + _TENSOR, _shortcut_tensor),
]


def read_resnet(file: WeightFile) -> Weights | None:
    """Read a ResNet, saved by itself or with its classifier."""
    tensors, unused = rename(file.tensors, _RULES)
    if not tensors:
        return None
    return Weights(
        source=file.source,
        format="a transformers ResNet",
        tensors=tensors,
        expects=RESNET_CONVENTIONS,
        unused=unused,
        norm_eps=default_norm_eps(tensors),
    )
