"""torchvision's ResNets as detectron2's converter renames them: the other file called R-50.pkl."""

from torch import Tensor

from detbench.weights.formats.keymap import Rule, rename
from detbench.weights.formats.torchvision_resnet import EXPECTS
from detbench.weights.record import BODY, Weights, usual_eps

_BLOCK = r"res([2-5])\.(\d+)\."
_RULES: list[Rule] = [
    (r"stem\.conv1\.norm\.(\w+)", BODY + r"stem.bn1.\1"),
    (r"stem\.conv1\.weight", BODY + "stem.conv1.weight"),
    (
        _BLOCK + r"conv(\d)\.norm\.(\w+)",
        lambda m: f"{BODY}layer{int(m[1]) - 1}.{m[2]}.bn{m[3]}.{m[4]}",
    ),
    (_BLOCK + r"(conv\d\.weight)", lambda m: f"{BODY}layer{int(m[1]) - 1}.{m[2]}.{m[3]}"),
    (
        _BLOCK + r"shortcut\.(norm\.)?(\w+)",
        lambda m: f"{BODY}layer{int(m[1]) - 1}.{m[2]}.downsample.{int(bool(m[3]))}.{m[4]}",
    ),
]


def read(source: str, tensors: dict[str, Tensor], author: object) -> Weights | None:
    if "res2.0.conv1.weight" not in tensors:
        return None
    renamed, unused = rename(tensors, _RULES)
    # Other projects' converters write the same names, and keep torchvision's conventions as a rule.
    expects, suggests = (EXPECTS, {}) if author == "torchvision" else ({}, EXPECTS)
    name, eps = "a ResNet converted for detectron2", usual_eps(renamed)
    return Weights(source, name, renamed, expects, suggests, unused, norm_eps=eps)
