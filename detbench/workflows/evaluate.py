"""`evaluate`, which is `detbench test`: scores a checkpoint on `DATASETS.TEST`."""

import os
from pathlib import Path

from detbench import distributed
from detbench.assembly.model import assemble_model, legacy_class_names
from detbench.assembly.resolve import follow_trained
from detbench.config.node import Config
from detbench.console import log
from detbench.data.annotations.table import Annotations
from detbench.data.build import build_datasets
from detbench.errors import InputError
from detbench.evaluation.build import Scores, evaluate_model
from detbench.evaluation.checks import check_test_set
from detbench.report.page import write_report
from detbench.runs.checkpoint import POINTER, last_checkpoint
from detbench.runs.folder import make_output_dir
from detbench.runtime.allocator import freed_memory_kept
from detbench.runtime.precision import inference_dtype
from detbench.weights.read import read_weights
from detbench.weights.record import Weights
from detbench.workflows.agreement import check_same_data, check_same_start
from detbench.workflows.session import open_session


def evaluate(cfg: Config, checkpoint: str | os.PathLike[str] | None = None) -> Scores:
    """Score a checkpoint: by default `OUTPUT_DIR`'s newest, or else `MODEL.WEIGHT`."""
    with open_session(cfg) as (cfg, policy, transcript):
        inference_dtype(cfg.DTYPE, policy.device)  # A wrong one must fail before any writing.
        _, datasets = build_datasets(cfg, train=False, test=True)
        if not datasets:
            raise InputError("DATASETS.TEST is empty. Add DATASETS.TEST FILE.json, in COCO format.")
        check_same_data([], datasets)
        weights = _weights_to_test(cfg, checkpoint)
        cfg = follow_trained(cfg, weights)
        model = assemble_model(cfg, weights, classes=None, strict=True).model
        check_same_start(model, 0)
        for dataset in datasets:
            dataset.annotations.log_problems()
            check_test_set(dataset, _class_names(weights, dataset.annotations), model)

        folder = Path(cfg.OUTPUT_DIR)
        if distributed.rank() == 0:
            transcript.path = make_output_dir(folder) / "log.txt"
        with freed_memory_kept():
            scores = evaluate_model(cfg, model.to(policy.device), weights.classes, datasets)
        if distributed.rank() == 0:
            write_report(folder, list(scores), Path(weights.source).name)
        return scores


def _weights_to_test(cfg: Config, given: str | os.PathLike[str] | None) -> Weights:
    if given:
        return read_weights(os.fspath(given))
    folder = Path(cfg.OUTPUT_DIR)
    if cfg.MODEL.WEIGHT and not (folder / POINTER).is_file():
        return read_weights(cfg.MODEL.WEIGHT)
    checkpoint = last_checkpoint(folder)
    if checkpoint is None:
        raise InputError(f"OUTPUT_DIR {folder} has no checkpoint to test. Add --ckpt FILE.")
    return checkpoint.weights


def _class_names(weights: Weights, annotations: Annotations) -> list[str]:
    """Take the names from the checkpoint or else from the test set, even if that fits badly."""
    if names := weights.classes or legacy_class_names(weights, [annotations]):
        return names
    if weights.class_count is not None:
        log.warning(
            f"The checkpoint has {weights.class_count} classes and no names, and "
            f"{annotations.path} lists {len(annotations.listed_names)}. Labels are taken to follow "
            "that list; check that they do."
        )
    return annotations.listed_names
