"""Builds the training data's parts from a config."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from detbench.config.node import Config
from detbench.console import log
from detbench.data.augmentation import ColourJitter
from detbench.data.dataset import Dataset, open_datasets
from detbench.data.loader.batches import BatchMaker, TrainLoader
from detbench.data.sampler import GlobalBatchSampler
from detbench.data.training_set import TrainingSet
from detbench.errors import InputError
from detbench.ops.geometry import GEOMETRIES

# About a second of decoding. A fork costs as much, since each page then faults when it is written.
_PIXELS_WORTH_A_FORK = 30_000_000


def build_datasets(cfg: Config, *, train: bool, test: bool) -> tuple[list[Dataset], list[Dataset]]:
    """Open the training sets and the test sets, or leave either list empty."""
    node = cfg.DATASETS
    opened = partial(
        open_datasets, crowds_as_objects=node.CROWDS_AS_OBJECTS, fields=node.OBJECT_FIELDS
    )
    splitting = node.VAL_FRACTION > 0 and not node.TEST
    if train and not node.TRAIN:
        raise InputError("DATASETS.TRAIN is empty. Add DATASETS.TRAIN FILE.json, in COCO format.")
    train_sets = opened(node.TRAIN) if train or (test and splitting) else []
    test_sets = opened(node.TEST) if test else []
    for i, dataset in enumerate(train_sets):
        if splitting and not (held := dataset.draw(node.VAL_FRACTION, node.SPLIT_SEED)).all():
            test_sets.append(dataset.only(held, "_held_out"))
            dataset = dataset.only(~held)
            log.info(f"Holding out {held.sum()} of the {len(held)} images of {dataset.name}")
        if node.TRAIN_FRACTION < 1:
            dataset = dataset.only(dataset.draw(node.TRAIN_FRACTION, ("part", node.SPLIT_SEED)))
        train_sets[i] = dataset
    return train_sets * train, test_sets * test


def build_training_set(cfg: Config, datasets: list[Dataset], classes: list[str]) -> TrainingSet:
    heads = {"masks": cfg.MODEL.MASK_ON, "keypoints": cfg.MODEL.KEYPOINT_ON}
    return TrainingSet(datasets, classes, GEOMETRIES[cfg.MODEL.GEOMETRY], **heads)


def build_train_loader(cfg: Config, examples: TrainingSet, *, pin: bool) -> TrainLoader:
    parts = build_sampler(cfg, examples), build_batch_maker(cfg, examples)
    return TrainLoader(*parts, cfg.DATALOADER.NUM_WORKERS, pin, cfg.SOLVER.ACCUMULATION_STEPS)


def workers_for_one_pass(cfg: Config, sizes: NDArray[np.int64]) -> int:
    """Return how many workers should load images of these [N, 2] sizes, once each."""
    is_little = sizes.prod(1).sum() < _PIXELS_WORTH_A_FORK
    if is_little and "DATALOADER.NUM_WORKERS" in cfg.derived:
        return 0
    return cfg.DATALOADER.NUM_WORKERS


def build_sampler(cfg: Config, examples: TrainingSet) -> GlobalBatchSampler:
    sampler = GlobalBatchSampler(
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
    return sampler.with_canvases(max(cfg.DATALOADER.CANVASES, 0))


def build_batch_maker(cfg: Config, examples: TrainingSet) -> BatchMaker:
    node = cfg.INPUT
    jitter = ColourJitter(node.BRIGHTNESS, node.CONTRAST, node.SATURATION, node.HUE)
    return BatchMaker(examples, jitter)
