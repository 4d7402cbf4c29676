"""What every loader returns: tensors under our names, and what they expect of the model."""

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypedDict

from torch import Tensor

from detbench.norms.kinds import is_folded

BODY = "backbone.body."
CLASSIFIER = "roi_heads.box.predictor.cls_score.weight"
KEYPOINTS = "roi_heads.keypoint.predictor.kps_score_lowres.bias"
RETINA_TOWER = "rpn.head.cls_tower.0.weight"

# Weights compute something else under any other value of these keys.
CONVENTIONS = (
    "INPUT.TO_BGR255",
    "INPUT.PIXEL_MEAN",
    "INPUT.PIXEL_STD",
    "MODEL.RESNETS.STRIDE_IN_1X1",
    "MODEL.GEOMETRY",
)
# Our checkpoints remember these too, but a new run may well change them.
ANCHOR_KEYS = (
    *(f"MODEL.RPN.{x}" for x in ("ANCHOR_SIZES", "ASPECT_RATIOS")),
    *(
        f"MODEL.RETINANET.{x}"
        for x in ("ANCHOR_SIZES", "ASPECT_RATIOS", "OCTAVE", "SCALES_PER_OCTAVE")
    ),
)
NORM_KEYS = tuple(
    f"MODEL.{x}.NORM_FUNC" for x in ("RESNETS", "FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD")
)
PREFERENCES = (
    *ANCHOR_KEYS,
    *NORM_KEYS,
    *(f"MODEL.GROUP_NORM.{name}" for name in ("NUM_GROUPS", "DIM_PER_GP", "EPSILON")),
    *(
        f"MODEL.ROI_{head}_HEAD.POOLER_{name}"
        for head in ("BOX", "MASK", "KEYPOINT")
        for name in ("RESOLUTION", "SAMPLING_RATIO", "SCALES")
    ),
    *(f"MODEL.{x}DILATION" for x in ("ROI_BOX_HEAD.", "ROI_MASK_HEAD.", "RESNETS.RES5_")),
    "MODEL.BATCH_NORM.EPSILON",
    "MODEL.CLS_AGNOSTIC_BBOX_REG",
    "MODEL.FPN.USE_RELU",
    "MODEL.RESNETS.CONTEXT_FUSION",
    "MODEL.ROI_HEADS.BBOX_REG_WEIGHTS",
)

IMAGENET_RGB = {
    "INPUT.TO_BGR255": False,
    "INPUT.PIXEL_MEAN": (0.485, 0.456, 0.406),
    "INPUT.PIXEL_STD": (0.229, 0.224, 0.225),
}


class StoredSettings(TypedDict):
    """How a model was configured, in the builtin types that a checkpoint holds."""

    config: dict[str, Any]  # every key, in nested dicts
    derived: list[str]  # the keys that the user left unset
    plugins: list[str]


@dataclass(frozen=True)
class Weights:
    """Claims only what the file can tell."""

    source: str
    format: str
    tensors: dict[str, Tensor]
    expects: dict[str, Any] = field(default_factory=dict)  # config keys; another value is an error
    suggests: dict[str, Any] = field(default_factory=dict)  # config keys, used where unset
    unused: list[str] = field(default_factory=list)  # the file's names that map to none of ours
    _: KW_ONLY
    classes: list[str] | None = None  # the names of labels 1, 2, ...
    norm_eps: dict[str, float] = field(default_factory=dict)  # of the batch norms where it is known
    frozen_norms: Collection[str] = ()  # batch norms whose statistics stood still in training
    stored: StoredSettings | None = None  # only in detbench's own files
    recipe: dict[str, Any] | None = None  # what makes base/rcnn_fpn.yaml an imported detector
    doubt: str = ""  # what the file leaves open, for a warning if the config does too

    @property
    def class_count(self) -> int | None:
        """Return the number of classes that it predicts, or None for a backbone or an RPN."""
        return class_count(self.tensors)

    @property
    def is_detector(self) -> bool:
        return "rpn.head.cls_logits.weight" in self.tensors

    def uncalibrated_norms(self) -> set[str]:
        """Return the batch norms whose stored statistics are not those of their input."""
        return {*self.frozen_norms, *folded_norms(self.tensors)}


def class_count(tensors: Mapping[str, Tensor]) -> int | None:
    if RETINA_TOWER in tensors:
        per_cell = len(tensors["rpn.head.bbox_pred.bias"]) // 4
        return len(tensors["rpn.head.cls_logits.bias"]) // per_cell
    return len(tensors[CLASSIFIER]) - 1 if CLASSIFIER in tensors else None


def resnet_depth(body: Mapping[str, Tensor]) -> int:
    """Tell the depth by the third stage, which every ResNet body has; or return 0."""
    blocks = sum(x.startswith(f"{BODY}layer3.") and x.endswith("conv1.weight") for x in body)
    bottlenecks = f"{BODY}layer3.0.conv3.weight" in body
    return {2: 18, 6: 50 if bottlenecks else 34, 23: 101, 36: 152}.get(blocks, 0)


def batch_norms(tensors: Mapping[str, Tensor]) -> list[str]:
    return [name.rpartition(".")[0] for name in tensors if name.endswith(".running_var")]


def untracked_norms(tensors: Mapping[str, Tensor]) -> list[str]:
    """Live batch norm counts its batches, and frozen batch norm does not."""
    return [x for x in batch_norms(tensors) if f"{x}.num_batches_tracked" not in tensors]


def folded_norms(tensors: Mapping[str, Tensor]) -> list[str]:
    fields = ("weight", "bias", "running_mean", "running_var")
    return [
        layer
        for layer in batch_norms(tensors)
        if is_folded({x: tensors[f"{layer}.{x}"] for x in fields if f"{layer}.{x}" in tensors})
    ]


def usual_eps(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    return dict.fromkeys(batch_norms(tensors), 1e-5)
