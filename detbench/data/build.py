"""Builds the training set, the sampler and the loader from a config."""

import numpy as np
from numpy.typing import NDArray

from detbench.config.node import Config
from detbench.data.augmentation import ColourJitter
from detbench.data.dataset import Dataset
from detbench.data.loader.batches import BatchMaker, TrainLoader
from detbench.data.sampler import GlobalBatchSampler
from detbench.data.training_set import TrainingSet
from detbench.ops.geometry import GEOMETRIES

# About a second of decoding. A fork costs as much, since each page then faults when it is written.
_PIXELS_WORTH_A_FORK = 30_000_000


def build_training_set(cfg: Config, datasets: list[Dataset], classes: list[str]) -> TrainingSet:
    return TrainingSet(
        [dataset.with_bit_depth(cfg.INPUT.BIT_DEPTH) for dataset in datasets],
        classes,
        GEOMETRIES[cfg.MODEL.GEOMETRY],
        masks=cfg.MODEL.MASK_ON,
        keypoints=cfg.MODEL.KEYPOINT_ON,
    )


def build_train_loader(cfg: Config, training_set: TrainingSet, *, pin: bool) -> TrainLoader:
    return TrainLoader(
        sampler=build_sampler(cfg, training_set),
        make_batch=build_batch_maker(cfg, training_set),
        workers=cfg.DATALOADER.NUM_WORKERS,
        pin=pin,
        micro_batches=cfg.SOLVER.ACCUMULATION_STEPS,
    )


def build_sampler(cfg: Config, training_set: TrainingSet) -> GlobalBatchSampler:
    sampler = GlobalBatchSampler(
        training_set.sizes,
        training_set.object_counts,
        batch_size=cfg.SOLVER.IMS_PER_BATCH,
        seed=cfg.SEED,
        short_sides=cfg.INPUT.MIN_SIZE_TRAIN,
        max_long_side=cfg.INPUT.MAX_SIZE_TRAIN,
        flip_x_probability=cfg.INPUT.HORIZONTAL_FLIP_PROB_TRAIN,
        flip_y_probability=cfg.INPUT.VERTICAL_FLIP_PROB_TRAIN,
        group_by_aspect=cfg.DATALOADER.ASPECT_RATIO_GROUPING,
        size_divisibility=cfg.DATALOADER.SIZE_DIVISIBILITY,
    )
    # CANVASES is still -1 in a config that has not been resolved for a device.
    return sampler.with_canvases(max(cfg.DATALOADER.CANVASES, 0))


def build_batch_maker(cfg: Config, training_set: TrainingSet) -> BatchMaker:
    jitter = ColourJitter(
        brightness=cfg.INPUT.BRIGHTNESS,
        contrast=cfg.INPUT.CONTRAST,
        saturation=cfg.INPUT.SATURATION,
        hue=cfg.INPUT.HUE,
    )
    return BatchMaker(training_set, jitter)


def workers_for_one_pass(cfg: Config, sizes: NDArray[np.int64]) -> int:
    """Return how many workers should load images of these [N, 2] sizes, once each.

    A small job gets none, unless the user has set `DATALOADER.NUM_WORKERS`.
    """
    is_small = sizes.prod(axis=1).sum() < _PIXELS_WORTH_A_FORK
    if is_small and "DATALOADER.NUM_WORKERS" in cfg.derived:
        return 0
    return cfg.DATALOADER.NUM_WORKERS
