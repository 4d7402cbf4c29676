"""What the importers of torchvision's and detectron2's Faster and Mask R-CNNs share."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

from detbench.weights.formats.keymap import Rule, rename
from detbench.weights.record import CLASSIFIER, Weights, class_count, resnet_depth

BOX_HEAD = "roi_heads.box."
MASK_HEAD = "roi_heads.mask."
WEIGHT_OR_BIAS = r"\.(?P<field>weight|bias)"

# How the names start, in either library, of the layers that boxes and masks depend on.
_ESSENTIAL_LAYER = re.compile(
    r"backbone\.|stem\.|res\d\.|rpn\.|proposal_generator\.rpn_head|roi_heads\.(box|mask)_"
)


def coco_names_by_id() -> list[str]:
    """Return the names of COCO's category ids from 1 on, with "N/A" for an id that is not used."""
    return MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:]


def add_heads(
    body: Weights,
    tensors: dict[str, Tensor],
    rules: Sequence[Rule],
    *,
    format: str,
    sampling_ratio: int,
    coco_classes: list[str],
) -> Weights | None:
    """Extend a detector's ResNet by its FPN, RPN and RoI heads.

    Args:
        body: the file, read as a ResNet.
        tensors: all of the file's tensors, under the names that `body.unused` lists.
        rules: the key map of everything but the ResNet.
        format: what messages call the file.
        sampling_ratio: the library's default for ROIAlign.
        coco_classes: the library's labels for COCO. They name the classes of any detector that
            has as many.

    Returns:
        None if there is no box head, or if the detector is a variant with layers that the rules
        do not cover. Only its body can then be used.
    """
    heads, unused = rename({name: tensors[name] for name in body.unused}, rules)
    if CLASSIFIER not in heads or any(_ESSENTIAL_LAYER.match(name) for name in unused):
        return None

    has_masks = any(name.startswith(MASK_HEAD) for name in heads)
    poolers: dict[str, Any] = {"MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": sampling_ratio}
    if has_masks:
        poolers["MODEL.ROI_MASK_HEAD.POOLER_SAMPLING_RATIO"] = sampling_ratio
    architecture = {
        "MODEL.BACKBONE.CONV_BODY": f"R-{resnet_depth(body.tensors)}-FPN",
        "MODEL.MASK_ON": has_masks,
    }
    return replace(
        body,
        format=format,
        tensors=body.tensors | heads,
        suggests=body.suggests | poolers,
        unused=unused,
        classes=coco_classes if len(coco_classes) == class_count(heads) else None,
        config_overrides=architecture | poolers,
    )
