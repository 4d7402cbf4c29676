"""Builds the training data's parts from a config."""

from yacs.config import CfgNode

from detbench.data.loader import BatchMaker, Feed
from detbench.data.planner import Planner
from detbench.data.training_set import TrainingSet
from detbench.data.transforms import ColourJitter
from detbench.ops.geometry import GEOMETRIES


def build_feed(cfg: CfgNode, examples: TrainingSet, *, pin: bool) -> Feed:
    parts = build_planner(cfg, examples), build_batch_maker(cfg, examples)
    return Feed(
        *parts, workers=cfg.DATALOADER.NUM_WORKERS, pin=pin, parts=cfg.SOLVER.ACCUMULATION_STEPS
    )


def build_planner(cfg: CfgNode, examples: TrainingSet) -> Planner:
    planner = Planner(
        examples.sizes,
        examples.object_counts,
        batch_size=cfg.SOLVER.IMS_PER_BATCH,
        seed=cfg.SEED,
        short_sides=cfg.INPUT.MIN_SIZE_TRAIN,
        longest_side=cfg.INPUT.MAX_SIZE_TRAIN,
        flip_x=cfg.INPUT.HORIZONTAL_FLIP_PROB_TRAIN,
        flip_y=cfg.INPUT.VERTICAL_FLIP_PROB_TRAIN,
        group_by_aspect=cfg.DATALOADER.ASPECT_RATIO_GROUPING,
        multiple=cfg.DATALOADER.SIZE_DIVISIBILITY,
    )
    return planner.with_canvases(max(cfg.DATALOADER.CANVASES, 0))


def build_batch_maker(cfg: CfgNode, examples: TrainingSet) -> BatchMaker:
    node = cfg.INPUT
    jitter = ColourJitter(node.BRIGHTNESS, node.CONTRAST, node.SATURATION, node.HUE)
    return BatchMaker(examples, jitter, GEOMETRIES[cfg.MODEL.GEOMETRY])
