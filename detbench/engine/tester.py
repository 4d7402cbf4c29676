"""Evaluates a model on `DATASETS.TEST`: during training, after it, or from a checkpoint."""

import os
from pathlib import Path

import torch

from detbench import distributed
from detbench.config.node import Config
from detbench.config.plugins import import_plugins
from detbench.config.resolve import follow_classes, follow_weights, resolve
from detbench.console import log, transcript
from detbench.data.dataset import Dataset, open_datasets
from detbench.engine.checkpoint import newest_checkpoint
from detbench.engine.device import choose_device, choose_dtype
from detbench.engine.folder import make_output_dir
from detbench.engine.models import load_for
from detbench.errors import InputError
from detbench.evaluation.loop import Evaluator, check_classes
from detbench.evaluation.scoring import Metrics
from detbench.inference.build import build_inference
from detbench.modeling.build import build_detector
from detbench.modeling.detector import GeneralizedRCNN
from detbench.weights.read import read_weights

Scores = dict[str, dict[str, Metrics]]
"""For each data set, its `metrics.json`."""


def evaluate(cfg: Config, checkpoint: str | os.PathLike[str] | None = None) -> Scores:
    """Score a checkpoint: by default `OUTPUT_DIR`'s newest, or else `MODEL.WEIGHT`."""
    with transcript() as record:
        cfg = resolve(cfg)
        device = choose_device(cfg.MODEL.DEVICE)
        dtype = choose_dtype(cfg.DTYPE, device)
        source = checkpoint or newest_checkpoint(Path(cfg.OUTPUT_DIR)) or cfg.MODEL.WEIGHT
        if not source:
            raise InputError(
                f"OUTPUT_DIR {cfg.OUTPUT_DIR} has no checkpoint to test. Add --ckpt FILE."
            )
        if not cfg.DATASETS.TEST:
            raise InputError("DATASETS.TEST is empty. Add DATASETS.TEST FILE.json, in COCO format.")
        with distributed.process_group(device):
            datasets = open_datasets(cfg.DATASETS.TEST)
            cfg, model, classes = load_trained(cfg, os.fspath(source))
            for dataset in datasets:
                dataset.annotations.log_problems()
                check_classes(dataset, classes or _legacy_classes(cfg, dataset))
            record.path = make_output_dir(cfg.OUTPUT_DIR) / "log.txt"
            return run_tests(cfg, model.to(device), dtype, classes, datasets)


def load_trained(cfg: Config, source: str) -> tuple[Config, GeneralizedRCNN, list[str] | None]:
    """Return a resolved config, its model with every layer loaded, and the classes if stored."""
    import_plugins(cfg.PLUGINS)
    weights = read_weights(source)
    cfg = follow_weights(cfg, weights)
    if weights.class_count is not None:
        cfg = follow_classes(cfg, weights.class_count, "the checkpoint")
    model = build_detector(cfg)
    load_for(cfg, model, weights, whole=True)
    return cfg, model, weights.classes


def run_tests(
    cfg: Config,
    model: GeneralizedRCNN,
    dtype: torch.dtype,
    classes: list[str] | None,
    datasets: list[Dataset],
) -> Scores:
    scores = {}
    for dataset in datasets:
        evaluator = Evaluator(
            build_inference(cfg, model, dtype),
            classes or dataset.annotations.listed_names,
            batch_size=max(1, cfg.TEST.IMS_PER_BATCH // distributed.world_size()),
            workers=cfg.DATALOADER.NUM_WORKERS,
            limit=max(100, cfg.MODEL.ROI_HEADS.DETECTIONS_PER_IMG),
        )
        scores[dataset.name] = evaluator(dataset, Path(cfg.OUTPUT_DIR) / "inference" / dataset.name)
        _log_expected(cfg, scores[dataset.name])
    return scores


def _legacy_classes(cfg: Config, dataset: Dataset) -> list[str]:
    """A legacy detector stores no classes: its labels count the annotation file's entries."""
    names, count = dataset.annotations.listed_names, cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES - 1
    if len(names) != count:
        log.warning(
            f"The checkpoint has {count} classes and no names, and {dataset.annotations.path} "
            f"lists {len(names)}. Labels are taken to follow that list; check that they do."
        )
    return names


def _log_expected(cfg: Config, metrics: dict[str, Metrics]) -> None:
    for task, name, (mean, std) in cfg.TEST.EXPECTED_RESULTS:
        value = metrics.get(task, {}).get(name, float("nan"))
        margin = cfg.TEST.EXPECTED_RESULTS_SIGMA_TOL * float(std)
        verdict = "PASS" if abs(value - float(mean)) < margin else "FAIL"
        log.info(f"{verdict}: {task} {name} is {value:.4f}; expected {mean} +- {margin:.4f}")
