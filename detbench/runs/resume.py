"""Decides whether a config may go on with the run in its folder, and says what changes."""

from detbench.config.node import Config, flatten
from detbench.assembly.resolve import follow_weights
from detbench.console import log
from detbench.runs.checkpoint import Checkpoint
from detbench.errors import InputError, some
from detbench.weights.record import CONVENTIONS, PREFERENCES

_MODEL_KEYS = (
    *CONVENTIONS,
    *PREFERENCES,
    *(f"MODEL.{part}." for part in ("BACKBONE", "RESNETS", "FPN")),
    *(f"MODEL.ROI_{head}_HEAD." for head in ("BOX", "MASK", "KEYPOINT")),
    *(f"MODEL.{x}" for x in ("MASK_ON", "KEYPOINT_ON", "RPN_ONLY", "RETINANET_ON")),
    "MODEL.ROI_HEADS.PLUGIN_HEADS",
)
_FREE_KEYS = ("MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA", "MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS")
_OF_THE_MACHINE = ("DATALOADER.NUM_WORKERS", "DTYPE")  # These are derived at each start.
_FIX = "Choose another OUTPUT_DIR; to start from this model there, give it as MODEL.WEIGHT."


def resumed_config(cfg: Config, checkpoint: Checkpoint, classes: list[str]) -> Config:
    """Fill unset keys as they were filled when the run started."""
    if checkpoint.weights.classes not in (None, classes):
        raise InputError(
            f"OUTPUT_DIR {cfg.OUTPUT_DIR} holds a run on other classes "
            f"({some(checkpoint.weights.classes or ())}). {_FIX}"
        )
    stored = checkpoint.config
    if stored is None:
        return follow_weights(cfg, checkpoint.weights)
    cfg = cfg.deriving({k: x for k, x in stored.derived.items() if k not in _OF_THE_MACHINE})
    changes = {
        name: f"{name} {stored.at(name)!r} -> {value!r}"
        for name, value in flatten(cfg)
        if value != stored.at(name) and name != "OUTPUT_DIR"
    }
    if stored.DTYPE == "auto" and "DTYPE" in cfg.derived:  # It has only been spelled out.
        del changes["DTYPE"]
    if other := [
        x for k, x in changes.items() if k.startswith(_MODEL_KEYS) and not k.startswith(_FREE_KEYS)
    ]:
        raise InputError(
            f"OUTPUT_DIR {cfg.OUTPUT_DIR} holds a run of another model: {'; '.join(other)}. {_FIX}"
        )
    if cfg.SOLVER.SCALE_TO_BATCH and "SOLVER.IMS_PER_BATCH" in changes:
        raise InputError(
            f"With SOLVER.SCALE_TO_BATCH, {changes['SOLVER.IMS_PER_BATCH']} would move the "
            "schedule under a run that has begun. Keep the batch, and raise "
            "SOLVER.ACCUMULATION_STEPS if memory is short; or start in another OUTPUT_DIR."
        )
    if changes.pop("MODEL.WEIGHT", None):
        log.warning(
            "MODEL.WEIGHT is not loaded, since this run is resumed. To start from it, choose "
            "another OUTPUT_DIR."
        )
    if changes:
        log.info(f"Changed since the checkpoint, and applied: {'; '.join(changes.values())}")
    return cfg
