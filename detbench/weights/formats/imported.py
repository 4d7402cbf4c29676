"""Whole Faster and Mask R-CNNs with an FPN, as torchvision and detectron2 save them."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

from detbench.weights.formats import detectron2_resnet, torchvision_resnet
from detbench.weights.formats.keymap import Rule, rename
from detbench.weights.record import (
    BODY,
    CLASSIFIER,
    Weights,
    class_count,
    resnet_depth,
    untracked_norms,
)

_BOX, _MASK, _FIELD = "roi_heads.box.", "roi_heads.mask.", r"\.(weight|bias)"
# From version 0.13, torchvision wraps its convolutions in a Sequential, hence the `.0`s.
_TORCHVISION: list[Rule] = [
    (
        r"backbone\.fpn\.(inner|layer)_blocks\.(\d)(?:\.0)?" + _FIELD,
        lambda m: f"backbone.fpn.fpn_{m[1]}{int(m[2]) + 1}.{m[3]}",
    ),
    (r"rpn\.head\.(conv|cls_logits|bbox_pred)(?:\.0\.0)?" + _FIELD, r"rpn.head.\1.\2"),
    (r"roi_heads\.box_head\.(fc[67]\.\w+)", _BOX + r"feature_extractor.\1"),
    (r"roi_heads\.(box|mask)_predictor\.(.+)", r"roi_heads.\1.predictor.\2"),
    (r"roi_heads\.mask_head\.(mask_fcn.+)", _MASK + r"feature_extractor.\1"),
    (
        r"roi_heads\.mask_head\.(\d)\.0" + _FIELD,
        lambda m: f"{_MASK}feature_extractor.mask_fcn{int(m[1]) + 1}.{m[2]}",
    ),
]
_RPN = {"conv": "conv", "objectness_logits": "cls_logits", "anchor_deltas": "bbox_pred"}
_DETECTRON2: list[Rule] = [
    (
        r"backbone\.fpn_lateral(\d)" + _FIELD,
        lambda m: f"backbone.fpn.fpn_inner{int(m[1]) - 1}.{m[2]}",
    ),
    (
        r"backbone\.fpn_output(\d)" + _FIELD,
        lambda m: f"backbone.fpn.fpn_layer{int(m[1]) - 1}.{m[2]}",
    ),
    (
        rf"proposal_generator\.rpn_head\.({'|'.join(_RPN)})" + _FIELD,
        lambda m: f"rpn.head.{_RPN[m[1]]}.{m[2]}",
    ),
    (
        r"roi_heads\.box_head\.fc([12])" + _FIELD,
        lambda m: f"{_BOX}feature_extractor.fc{int(m[1]) + 5}.{m[2]}",
    ),
    (r"roi_heads\.box_predictor\.(\w+\.\w+)", _BOX + r"predictor.\1"),
    (r"roi_heads\.mask_head\.(mask_fcn\d\.\w+)", _MASK + r"feature_extractor.\1"),
    (r"roi_heads\.mask_head\.deconv" + _FIELD, _MASK + r"predictor.conv5_mask.\1"),
    (r"roi_heads\.mask_head\.predictor" + _FIELD, _MASK + r"predictor.mask_fcn_logits.\1"),
]
_DETECTRON2_DEFAULTS = {
    "INPUT.TO_BGR255": True,
    "INPUT.PIXEL_MEAN": (103.53, 116.28, 123.675),
    "INPUT.PIXEL_STD": (1.0, 1.0, 1.0),
    "MODEL.RESNETS.STRIDE_IN_1X1": True,
}


def read_torchvision(source: str, tensors: dict[str, Tensor]) -> Weights | None:
    body = torchvision_resnet.read(source, tensors)
    weights = _with_heads(body, tensors, _TORCHVISION, "torchvision", sampling_ratio=2)
    if weights is None:
        return None
    # Its published weights predate both those wrappers and its frozen norm's epsilon.
    variances = (weights.tensors[f"{layer}.running_var"] for layer in weights.norm_eps)
    eps = 0 if "rpn.head.conv.weight" in tensors and all(x.all() for x in variances) else 1e-5
    expects = torchvision_resnet.EXPECTS | {"MODEL.GEOMETRY": "torchvision"}
    return replace(
        weights, expects=expects, norm_eps=dict.fromkeys(weights.norm_eps, eps), doubt=""
    )


def read_detectron2(source: str, tensors: dict[str, Tensor], author: object) -> Weights | None:
    inner = {name.removeprefix("backbone.bottom_up."): x for name, x in tensors.items()}
    body = detectron2_resnet.read(source, inner, None)
    if body is None or inner.keys() == tensors.keys():
        return None
    conventions = dict(_DETECTRON2_DEFAULTS)
    doubt = "A detectron2 file does not hold its preprocessing" * (author != "Detectron2 Model Zoo")
    if len(set(body.tensors[f"{BODY}layer1.0.conv2.weight"].shape[:2])) > 1:  # Its ResNeXt
        conventions["INPUT.PIXEL_STD"] = (57.375, 57.12, 58.395)
        conventions["MODEL.RESNETS.STRIDE_IN_1X1"] = False
    frozen = untracked_norms(body.tensors)
    body = replace(body, suggests=conventions, frozen_norms=frozen, doubt=doubt)
    weights = _with_heads(body, inner, _DETECTRON2, "detectron2", sampling_ratio=0)
    if weights is None:
        return body
    # It puts the background's score last, and has no box or mask for the background.
    ours, classes = weights.tensors, len(weights.tensors[CLASSIFIER]) - 1
    agnostic = len(ours[f"{_BOX}predictor.bbox_pred.bias"]) < 4 * classes
    for name, x in ours.items():
        if ".cls_score." in name:
            ours[name] = x.roll(1, 0)
        elif "predictor.bbox_pred." in name:
            ours[name] = torch.cat([torch.zeros_like(x[:4]), x])
        elif ".mask_fcn_logits." in name:
            ours[name] = torch.cat([torch.zeros_like(x[:1]), x.expand(classes, *x.shape[1:])])
    suggests = weights.suggests | {"MODEL.CLS_AGNOSTIC_BBOX_REG": agnostic}
    return replace(weights, expects={"MODEL.GEOMETRY": "aligned"}, suggests=suggests)


def _with_heads(
    body: Weights | None,
    tensors: dict[str, Tensor],
    rules: list[Rule],
    library: str,
    *,
    sampling_ratio: int,
) -> Weights | None:
    """Return None for a variant that has other layers, of which only the body can be used."""
    heads, unused = rename({name: tensors[name] for name in body.unused} if body else {}, rules)
    foreign = r"backbone\.|stem\.|res\d\.|rpn\.|proposal_generator\.rpn_head|roi_heads\.(box|mask)_"
    if body is None or CLASSIFIER not in heads or any(re.match(foreign, x) for x in unused):
        return None
    masks = any(name.startswith(_MASK) for name in heads)
    poolers = (f"MODEL.ROI_{x}_HEAD.POOLER_SAMPLING_RATIO" for x in ["BOX"] + ["MASK"] * masks)
    suggests: dict[str, Any] = dict.fromkeys(poolers, sampling_ratio)
    _, *names = MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    names = [name for name in names if name != "N/A" or library == "torchvision"]
    depth = resnet_depth(body.tensors)
    structure = {"MODEL.BACKBONE.CONV_BODY": f"R-{depth}-FPN", "MODEL.MASK_ON": masks}
    return replace(
        body,
        format=f"a {library} detector",
        tensors=body.tensors | heads,
        suggests=(body.suggests if library == "detectron2" else {}) | suggests,
        unused=unused,
        classes=names if len(names) == class_count(heads) else None,
        recipe=structure | suggests,
    )
