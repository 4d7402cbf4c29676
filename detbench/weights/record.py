"""What every loader returns: tensors under our names, and what they expect of the model."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

BODY = "backbone.body."
CLASSIFIER = "roi_heads.box.predictor.cls_score.weight"

# Weights compute something else under any other value of these keys.
CONVENTIONS = (
    "INPUT.TO_BGR255",
    "INPUT.PIXEL_MEAN",
    "INPUT.PIXEL_STD",
    "MODEL.RESNETS.STRIDE_IN_1X1",
    "MODEL.GEOMETRY",
)
# Our checkpoints remember these too, but a new run may well change them.
ANCHOR_KEYS = ("MODEL.RPN.ANCHOR_SIZES", "MODEL.RPN.ASPECT_RATIOS")
PREFERENCES = (
    *(f"MODEL.{part}.NORM_FUNC" for part in ("RESNETS", "FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD")),
    *(f"MODEL.GROUP_NORM.{name}" for name in ("NUM_GROUPS", "DIM_PER_GP", "EPSILON")),
    "MODEL.BATCH_NORM.EPSILON",
    *ANCHOR_KEYS,
)
FOLLOWED_KEYS = CONVENTIONS + PREFERENCES

IMAGENET_RGB = {
    "INPUT.TO_BGR255": False,
    "INPUT.PIXEL_MEAN": (0.485, 0.456, 0.406),
    "INPUT.PIXEL_STD": (0.229, 0.224, 0.225),
}


@dataclass(frozen=True)
class Weights:
    """Claims only what the file can tell."""

    source: str
    format: str
    tensors: dict[str, Tensor]
    expects: dict[str, Any] = field(default_factory=dict)  # config keys; another value is an error
    suggests: dict[str, Any] = field(default_factory=dict)  # config keys, used where unset
    unused: list[str] = field(default_factory=list)  # the file's names that map to none of ours
    classes: list[str] | None = None  # the names of labels 1, 2, ...
    live_eps: float = 1e-5  # added to the variance by the file's batch norms that trained
    frozen_eps: float = 1e-5  # and by those that were frozen

    @property
    def class_count(self) -> int | None:
        """Return the number of classes that a detector predicts, or None for a backbone."""
        return len(self.tensors[CLASSIFIER]) - 1 if CLASSIFIER in self.tensors else None

    def batch_norms(self) -> list[str]:
        return [name.rpartition(".")[0] for name in self.tensors if name.endswith(".running_var")]

    def eps(self, layer: str) -> float:
        return self.live_eps if f"{layer}.num_batches_tracked" in self.tensors else self.frozen_eps
