"""Evaluates a model on `DATASETS.TEST`: during training, after it, or from a checkpoint."""

import os
from dataclasses import replace
from pathlib import Path

from detbench import distributed
from detbench.assembly.model import load_trained
from detbench.config.node import Config
from detbench.console import log
from detbench.data.build import build_datasets, workers_for_one_pass
from detbench.data.dataset import Dataset
from detbench.errors import InputError
from detbench.evaluation.loop import Evaluator, check_test_set
from detbench.evaluation.proposals import one_class
from detbench.evaluation.scoring import Metrics
from detbench.inference.build import build_pipeline
from detbench.modeling.detector import GeneralizedRCNN
from detbench.modeling.packing import weights_packed
from detbench.report.page import write_report
from detbench.runs.checkpoint import POINTER, last_checkpoint
from detbench.runs.folder import make_output_dir
from detbench.runtime.allocator import freed_memory_kept
from detbench.runtime.precision import inference_dtype
from detbench.weights.read import read_weights
from detbench.weights.record import Weights
from detbench.workflows.agreement import check_same_data, check_same_start
from detbench.workflows.session import open_session

Scores = dict[str, dict[str, Metrics]]
"""For each data set, its `metrics.json`."""


def evaluate(cfg: Config, checkpoint: str | os.PathLike[str] | None = None) -> Scores:
    """Score a checkpoint: by default `OUTPUT_DIR`'s newest, or else `MODEL.WEIGHT`."""
    with open_session(cfg) as (cfg, policy, transcript):
        inference_dtype(cfg.DTYPE, policy.device)  # A wrong one must fail before any writing.
        _, datasets = build_datasets(cfg, train=False, test=True)
        if not datasets:
            raise InputError("DATASETS.TEST is empty. Add DATASETS.TEST FILE.json, in COCO format.")
        check_same_data(test=datasets)
        weights = _weights_to_test(cfg, checkpoint)
        cfg, model, classes = load_trained(cfg, weights)
        check_same_start(model, 0)
        for dataset in datasets:
            dataset.annotations.log_problems()
            check_test_set(dataset, classes or _legacy_classes(weights, dataset), model)
        if distributed.rank() == 0:
            transcript.path = make_output_dir(Path(cfg.OUTPUT_DIR)) / "log.txt"
        with freed_memory_kept():
            scores = run_tests(cfg, model.to(policy.device), classes, datasets)
        if distributed.rank() == 0:
            write_report(Path(cfg.OUTPUT_DIR), list(scores), Path(weights.source).name)
        return scores


def _weights_to_test(cfg: Config, given: str | os.PathLike[str] | None) -> Weights:
    folder = Path(cfg.OUTPUT_DIR)
    if not given and ((folder / POINTER).is_file() or not cfg.MODEL.WEIGHT):
        if last := last_checkpoint(folder):
            return last.weights
        raise InputError(f"OUTPUT_DIR {folder} has no checkpoint to test. Add --ckpt FILE.")
    return read_weights(os.fspath(given or cfg.MODEL.WEIGHT))


def run_tests(
    cfg: Config,
    model: GeneralizedRCNN,
    classes: list[str] | None,
    datasets: list[Dataset],
) -> Scores:
    scores = {}
    for dataset in datasets:
        if model.is_rpn_only:
            dataset = replace(dataset, annotations=one_class(dataset.annotations))
            classes = dataset.annotations.names
        evaluator = Evaluator(
            build_pipeline(cfg, model),
            classes or dataset.annotations.listed_names,
            batch_size=max(1, cfg.TEST.IMS_PER_BATCH // distributed.world_size()),
            workers=workers_for_one_pass(cfg, dataset.annotations.sizes),
            limit=100 if model.is_rpn_only else max(100, model.postprocessor.per_image),
            sigmas=cfg.TEST.KEYPOINT_SIGMAS,
        )
        folder = Path(cfg.OUTPUT_DIR) / "inference" / dataset.name
        with weights_packed(model):
            scores[dataset.name] = evaluator(dataset, folder)
        _log_expected(cfg, scores[dataset.name])
    return scores


def _legacy_classes(weights: Weights, dataset: Dataset) -> list[str]:
    """A legacy detector stores no classes: its labels count the annotation file's entries."""
    names, count = dataset.annotations.listed_names, weights.class_count
    if count not in (None, len(names)):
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
