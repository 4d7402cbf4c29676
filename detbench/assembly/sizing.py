"""Chooses image sizes and limits on detections that suit the data. `resolve` applies them."""

import math
from typing import Any

from detbench.config.node import Config
from detbench.modeling.build import has_anchors

CROWDING_KEYS = ("MODEL.ROI_HEADS.DETECTIONS_PER_IMG", "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST")
ELONGATION = 5 / 3  # of the limit on the long side to the short side, as 1333 is to 800

_DETECTIONS_PER_OBJECT = 2
_PROPOSALS_PER_DETECTION = 3
_ANCHOR_FREE_PROPOSALS_PER_OBJECT = 5
_DETECTIONS_MULTIPLE = 100
_MAX_DETECTIONS = 1000


def size_settings(cfg: Config, short_side: int) -> dict[str, Any]:
    """Return the four image sizes for a short side, unless the user has set one to follow."""
    chosen = cfg.chosen()
    train = max(chosen.get("INPUT.MIN_SIZE_TRAIN", (short_side,)))
    test = chosen.get("INPUT.MIN_SIZE_TEST", train)
    long_side = chosen.get("INPUT.MAX_SIZE_TRAIN", train * ELONGATION)
    return {
        "INPUT.MIN_SIZE_TRAIN": (train,),
        "INPUT.MAX_SIZE_TRAIN": round(long_side),
        "INPUT.MIN_SIZE_TEST": test,
        "INPUT.MAX_SIZE_TEST": round(long_side * test / train),
    }


def crowding_settings(cfg: Config, max_objects: int) -> dict[str, Any]:
    """Return limits that leave room for the objects of the most crowded image."""
    multiples = math.ceil(_DETECTIONS_PER_OBJECT * max(max_objects, 1) / _DETECTIONS_MULTIPLE)
    detections = min(multiples * _DETECTIONS_MULTIPLE, _MAX_DETECTIONS)
    proposals = _PROPOSALS_PER_DETECTION * detections
    if not has_anchors(cfg):  # The best proposals then score highest, so fewer do.
        proposals = min(max(_ANCHOR_FREE_PROPOSALS_PER_OBJECT * max_objects, detections), proposals)
    limits = (detections, proposals)
    return dict(zip(CROWDING_KEYS, limits, strict=True))
