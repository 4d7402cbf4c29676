"""Decides whether a config may go on with the run in its folder, and says what changes."""

from pathlib import Path

from detbench import distributed
from detbench.assembly.resolve import follow_run, follow_weights
from detbench.config.node import Config, flatten
from detbench.console import log
from detbench.errors import InputError, some
from detbench.runs.checkpoint import BEST, Checkpoint, read_checkpoint
from detbench.runs.checkpointer import NO_SCORE_YET, BestScore
from detbench.weights.record import CONVENTIONS, PREFERENCES

# The starts of the keys that define the model, and so cannot change within a run.
_MODEL_KEYS = (
    *CONVENTIONS,
    *PREFERENCES,
    "MODEL.BACKBONE.",
    "MODEL.RESNETS.",
    "MODEL.FPN.",
    "MODEL.ROI_BOX_HEAD.",
    "MODEL.ROI_MASK_HEAD.",
    "MODEL.ROI_KEYPOINT_HEAD.",
    "MODEL.MASK_ON",
    "MODEL.KEYPOINT_ON",
    "MODEL.RPN_ONLY",
    "MODEL.RETINANET_ON",
    "MODEL.ROI_HEADS.PLUGIN_HEADS",
)
# These lie in those sections, but only affect a loss or post-processing.
_EXCEPTIONS = ("MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA", "MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS")
_FIX = "Choose another OUTPUT_DIR; to start from this model there, give it as MODEL.WEIGHT."


def resumed_config(cfg: Config, checkpoint: Checkpoint, classes: list[str]) -> Config:
    """Fill unset keys as they were filled when the run started, and refuse another model."""
    stored_classes = checkpoint.weights.classes
    if stored_classes is not None and stored_classes != classes:
        raise InputError(
            f"OUTPUT_DIR {cfg.OUTPUT_DIR} holds a run on other classes "
            f"({some(stored_classes)}). {_FIX}"
        )
    stored = checkpoint.config
    if stored is None:
        return follow_weights(cfg, checkpoint.weights)
    cfg = follow_run(cfg, stored)
    changes = _describe_changes(stored, cfg)
    _refuse_forbidden_changes(cfg, changes)
    if changes.pop("MODEL.WEIGHT", None):
        log.warning(
            "MODEL.WEIGHT is not loaded, since this run is resumed. To start from it, choose "
            "another OUTPUT_DIR."
        )
    if changes:
        log.info(f"Changed since the checkpoint, and applied: {'; '.join(changes.values())}")
    return cfg


def resumed_best_score(cfg: Config) -> BestScore:
    """Return the run's best score so far, if it was on the same data. Call on all ranks."""
    best = _read_best_score(cfg) if distributed.rank() == 0 else NO_SCORE_YET
    return distributed.gather(best)[0]


def _read_best_score(cfg: Config) -> BestScore:
    try:
        checkpoint = read_checkpoint(Path(cfg.OUTPUT_DIR) / BEST)
        stored = checkpoint.config
    except InputError:
        return NO_SCORE_YET
    if stored is None or _test_data(stored) != _test_data(cfg):
        return NO_SCORE_YET
    score = float(checkpoint.content.get("score", NO_SCORE_YET.score))
    return BestScore(score, checkpoint.iteration)


def _test_data(cfg: Config) -> object:
    """Return the keys that decide what is scored. A held-out split depends on all of DATASETS."""
    return cfg.DATASETS.TEST or cfg.DATASETS


def _describe_changes(old: Config, new: Config) -> dict[str, str]:
    changes = {
        name: f"{name} {old.at(name)!r} -> {value!r}"
        for name, value in flatten(new)
        if value != old.at(name) and name != "OUTPUT_DIR"
    }
    if old.DTYPE == "auto" and "DTYPE" in new.derived:  # It has only been spelled out.
        del changes["DTYPE"]
    return changes


def _refuse_forbidden_changes(cfg: Config, changes: dict[str, str]) -> None:
    of_the_model = [
        change
        for name, change in changes.items()
        if name.startswith(_MODEL_KEYS) and not name.startswith(_EXCEPTIONS)
    ]
    if of_the_model:
        raise InputError(
            f"OUTPUT_DIR {cfg.OUTPUT_DIR} holds a run of another model: "
            f"{'; '.join(of_the_model)}. {_FIX}"
        )
    if cfg.SOLVER.SCALE_TO_BATCH and "SOLVER.IMS_PER_BATCH" in changes:
        raise InputError(
            f"With SOLVER.SCALE_TO_BATCH, {changes['SOLVER.IMS_PER_BATCH']} would move the "
            "schedule under a run that has begun. Keep the batch, and raise "
            "SOLVER.ACCUMULATION_STEPS if memory is short; or start in another OUTPUT_DIR."
        )
