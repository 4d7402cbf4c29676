"""ResNets saved by Hugging Face's transformers, such as microsoft/resnet-50."""

from torch import Tensor

from detbench.weights.formats.keymap import Rule, rename
from detbench.weights.formats.torchvision_resnet import EXPECTS
from detbench.weights.record import BODY, Weights, usual_eps

_KINDS = {"convolution": "conv", "normalization": "bn"}
_LAYER = r"\.(convolution|normalization)\.(\w+)"
_BLOCK = r"(?:resnet\.)?encoder\.stages\.(\d)\.layers\.(\d+)\."
_RULES: list[Rule] = [
    (r"(?:resnet\.)?embedder\.embedder" + _LAYER, lambda m: f"{BODY}stem.{_KINDS[m[1]]}1.{m[2]}"),
    (
        _BLOCK + r"layer\.(\d)" + _LAYER,
        lambda m: f"{BODY}layer{int(m[1]) + 1}.{m[2]}.{_KINDS[m[4]]}{int(m[3]) + 1}.{m[5]}",
    ),
    (
        _BLOCK + "shortcut" + _LAYER,
        lambda m: f"{BODY}layer{int(m[1]) + 1}.{m[2]}.downsample.{list(_KINDS).index(m[3])}.{m[4]}",
    ),
]


def read(source: str, tensors: dict[str, Tensor]) -> Weights | None:
    renamed, unused = rename(tensors, _RULES)
    name, eps = "a transformers ResNet", usual_eps(renamed)
    return Weights(source, name, renamed, EXPECTS, unused=unused, norm_eps=eps) if renamed else None
