"""Caffe2 and Detectron: the MSRA and FAIR backbones, and whole detectors.

Their batch norms are folded as a rule: a file holds s and b of y = s * x + b, and no statistics.
"""

import re
from dataclasses import replace

import torch
from torch import Tensor

from detbench.weights.formats.keymap import Rule, rename
from detbench.weights.record import BODY, Weights, usual_eps

_EXPECTS = {
    "INPUT.TO_BGR255": True,
    "INPUT.PIXEL_MEAN": (102.9801, 115.9465, 122.7717),
    "INPUT.PIXEL_STD": (1.0, 1.0, 1.0),
}
_KINDS = {"w": "weight", "s": "weight", "b": "bias", "rm": "running_mean", "riv": "running_var"}
_KINDS |= {name: name for name in ("running_mean", "running_var")}
_NORM_FIELD = "([sb]|rm|riv|running_mean|running_var)"
_CONVS = {"1": "downsample.0", "2a": "conv1", "2b": "conv2", "2c": "conv3"}
_NORMS = {"1": "downsample.1", "2a": "bn1", "2b": "bn2", "2c": "bn3"}
_BRANCH = r"res([2-5])_(\d+)_branch(1|2[abc])"


def _block(match: re.Match[str]) -> str:
    return f"{BODY}layer{int(match[1]) - 1}.{match[2]}."


# The body's convolution biases match no rule: Detectron does not use them either.
_RULES: list[Rule] = [
    (r"conv1_w", BODY + "stem.conv1.weight"),
    ("(?:res_conv1_bn|conv1_gn)_" + _NORM_FIELD, lambda m: f"{BODY}stem.bn1.{_KINDS[m[1]]}"),
    (_BRANCH + "_w", lambda m: f"{_block(m)}{_CONVS[m[3]]}.weight"),
    (_BRANCH + "_[bg]n_" + _NORM_FIELD, lambda m: f"{_block(m)}{_NORMS[m[3]]}.{_KINDS[m[4]]}"),
    (
        r"fpn_(inner_)?res([2-5])_\d+_sum(?:_lateral)?_([wb])",
        lambda m: f"backbone.fpn.fpn_{'inner' if m[1] else 'layer'}{int(m[2]) - 1}.{_KINDS[m[3]]}",
    ),
    (r"conv_rpn(?:_fpn2)?_([wb])", lambda m: f"rpn.head.conv.{_KINDS[m[1]]}"),
    (r"rpn_(cls_logits|bbox_pred)(?:_fpn2)?_([wb])", lambda m: f"rpn.head.{m[1]}.{_KINDS[m[2]]}"),
    (r"(fc[67])_([wb])", lambda m: f"roi_heads.box.feature_extractor.{m[1]}.{_KINDS[m[2]]}"),
    (r"(cls_score|bbox_pred)_([wb])", lambda m: f"roi_heads.box.predictor.{m[1]}.{_KINDS[m[2]]}"),
    (
        r"_\[mask\]_(fcn\d+)_([wb])",
        lambda m: f"roi_heads.mask.feature_extractor.mask_{m[1]}.{_KINDS[m[2]]}",
    ),
    (
        r"(conv_fcn\d+)_([wb])",
        lambda m: f"roi_heads.keypoint.feature_extractor.{m[1]}.{_KINDS[m[2]]}",
    ),
    (r"(kps_score_lowres)_([wb])", lambda m: f"roi_heads.keypoint.predictor.{m[1]}.{_KINDS[m[2]]}"),
    (
        r"(conv5_mask|mask_fcn_logits)_([wb])",
        lambda m: f"roi_heads.mask.predictor.{m[1]}.{_KINDS[m[2]]}",
    ),
]


def read(source: str, blobs: dict[str, Tensor]) -> Weights | None:
    if "conv1_w" not in blobs:
        return None
    tensors, unused = rename(blobs, _RULES)
    scales = rename({name: x for name, x in blobs.items() if name.endswith("_bn_s")}, _RULES)[0]
    norm_eps, layers = usual_eps(tensors), [name.removesuffix(".weight") for name in scales]
    folded = [layer for layer in layers if layer not in norm_eps]
    for layer in folded:
        tensors[f"{layer}.running_mean"] = torch.zeros_like(tensors[f"{layer}.weight"])
        tensors[f"{layer}.running_var"] = torch.ones_like(tensors[f"{layer}.weight"])
    # The file does not fix the stride. Only MSRA's ResNets have it in the 1x1.
    kernel = blobs.get("res2_0_branch2b_w")
    grouped = kernel is not None and kernel.shape[0] != kernel.shape[1]
    suggests = {"MODEL.RESNETS.STRIDE_IN_1X1": bool(scales) and not grouped}
    expects = _EXPECTS | ({"MODEL.GEOMETRY": "legacy"} if "rpn.head.conv.weight" in tensors else {})
    unused = [name for name in unused if not name.endswith("_momentum")]
    eps = norm_eps | dict.fromkeys(folded, 0)
    weights = Weights(
        source, "Caffe2", tensors, expects, suggests, unused, norm_eps=eps, frozen_norms=folded
    )
    if norm_eps:
        doubt = "Unlike Detectron's own files it has statistics, and may expect another PIXEL_STD"
        return replace(weights, expects={}, suggests=suggests | expects, doubt=doubt)
    return weights
