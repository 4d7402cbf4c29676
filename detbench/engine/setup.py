"""Everything that precedes the first step. It checks all input, and writes nothing."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from detbench import distributed
from detbench.config.consistency import warn_of_idle_keys
from detbench.config.node import Config
from detbench.config.plugins import import_plugins
from detbench.config.resolve import follow_classes, follow_weights
from detbench.console import log
from detbench.data.build import build_feed
from detbench.data.dataset import Dataset, open_datasets
from detbench.data.loader import Feed
from detbench.data.training_set import TrainingSet
from detbench.engine.accelerate import accelerate, choose_effort, commonest_shapes, object_slots
from detbench.engine.checkpoint import Checkpoint, newest_checkpoint, read_checkpoint
from detbench.engine.device import choose_dtype
from detbench.engine.folder import check_output_dir
from detbench.engine.models import load_for, with_legacy_classes
from detbench.engine.norm_report import check_synchronisation, report_norms
from detbench.engine.norm_upkeep import calibrate
from detbench.engine.objective import Objective
from detbench.engine.solver import build_solver
from detbench.engine.step import Step
from detbench.errors import InputError, some
from detbench.evaluation.loop import check_classes
from detbench.modeling.build import build_detector
from detbench.modeling.detector import GeneralizedRCNN
from detbench.ops.geometry import GEOMETRIES
from detbench.weights.read import read_weights

_CANVASES_ON_GPU = 3


@dataclass
class Run:
    cfg: Config  # resolved
    model: GeneralizedRCNN
    step: Step
    feed: Feed
    test_sets: list[Dataset]
    start: int  # steps already taken

    @property
    def classes(self) -> list[str]:
        return self.feed.make_batch.examples.classes


def set_up(cfg: Config, device: torch.device, *, testing: bool, resume: bool = True) -> Run:
    dtype = choose_dtype(cfg.DTYPE, device)
    _check_batch_size(cfg.SOLVER.IMS_PER_BATCH)
    warn_of_idle_keys(cfg)
    import_plugins(cfg.PLUGINS)
    if not cfg.DATASETS.TRAIN:
        raise InputError("DATASETS.TRAIN is empty. Add DATASETS.TRAIN FILE.json, in COCO format.")
    train_sets = open_datasets(cfg.DATASETS.TRAIN)
    test_sets = open_datasets(cfg.DATASETS.TEST) if testing or cfg.SOLVER.TEST_PERIOD else []
    classes = list(dict.fromkeys(name for x in train_sets for name in x.annotations.names))
    for dataset in test_sets:
        check_classes(dataset, classes)

    path = newest_checkpoint(Path(cfg.OUTPUT_DIR)) if resume else None
    checkpoint = read_checkpoint(path) if path else None
    weights = (
        checkpoint.weights
        if checkpoint
        else read_weights(cfg.MODEL.WEIGHT)
        if cfg.MODEL.WEIGHT
        else None
    )
    if weights:
        weights = with_legacy_classes(weights, train_sets[0].annotations)
        cfg = follow_weights(cfg, weights)
    if checkpoint and checkpoint.weights.classes not in (None, classes):
        raise InputError(
            f"OUTPUT_DIR {cfg.OUTPUT_DIR} holds a run on other classes "
            f"({some(checkpoint.weights.classes or ())}). Choose another OUTPUT_DIR."
        )
    cfg = follow_classes(cfg, len(classes), "the training data")
    cfg = _fix_canvases(cfg, device, checkpoint)
    examples = TrainingSet(
        train_sets, classes, GEOMETRIES[cfg.MODEL.GEOMETRY], masks=cfg.MODEL.MASK_ON
    )
    for dataset in train_sets + test_sets:
        dataset.annotations.log_problems()
    log.info(f"Training data: {examples.summary()}")

    model = build_detector(cfg)
    loaded = (
        load_for(cfg, model, weights, classes=classes, whole=bool(checkpoint)).loaded
        if weights
        else []
    )
    if resume:
        check_output_dir(Path(cfg.OUTPUT_DIR))
    model.to(device).train()
    feed = build_feed(cfg, examples, pin=device.type == "cuda")
    pretrained = {model.get_submodule(name.rpartition(".")[0]) for name in loaded}
    report_norms(
        model,
        images_per_rank=cfg.SOLVER.IMS_PER_BATCH // distributed.world_size(),
        pretrained=pretrained,
    )
    check_synchronisation(model, device)
    if weights and not checkpoint:
        calibrate(cfg, model, weights, partial(feed, 0))
    solver, start = build_solver(cfg, model, dtype), 0
    if checkpoint:
        solver.load_state_dict(checkpoint.solver_state(list(solver.parameters)))
        start = checkpoint.iteration
        log.info(f"Resuming from {checkpoint.path}, at iteration {start}")

    objective = Objective(model, device, dtype)
    feed = _speed_up(cfg, objective, feed, start)
    return Run(cfg, model, Step(objective, solver), feed, test_sets, start)


def _check_batch_size(images: int) -> None:
    ranks = distributed.world_size()
    if images % ranks:
        nearest = [str(x) for x in (images - images % ranks, images + -images % ranks) if x]
        raise InputError(
            f"SOLVER.IMS_PER_BATCH is {images}, for all processes together, which does not divide "
            f"among {ranks}. Use {' or '.join(nearest)}."
        )


def _fix_canvases(cfg: Config, device: torch.device, checkpoint: Checkpoint | None) -> Config:
    """Padding changes results, so a run keeps its rule even if it moves to another device."""
    canvases = _CANVASES_ON_GPU if device.type == "cuda" else 0
    if checkpoint and checkpoint.config:
        canvases = checkpoint.config["DATALOADER"]["CANVASES"]
    chosen = {k: x for k, x in cfg.chosen().items() if (k, x) != ("DATALOADER.CANVASES", -1)}
    return Config.of(chosen, cfg.derived | {"DATALOADER.CANVASES": canvases})


def _speed_up(cfg: Config, objective: Objective, feed: Feed, start: int) -> Feed:
    """Prepare the fast way if it is wanted, and return a feed whose batches fit it."""
    planner, steps = feed.planner, cfg.SOLVER.MAX_ITER - start
    if steps <= 0:
        return feed
    slotted = replace(planner, least_slots=object_slots(planner.object_counts))
    upcoming = list(islice(slotted.plans(start), min(steps, 1000)))
    plans = commonest_shapes(upcoming, len(planner.canvases) or 2)
    if effort := choose_effort(cfg.ACCELERATE, objective, upcoming, len(plans), steps):
        examples = [feed.load(plan).to(objective.device) for plan in plans]
        accelerate(objective, examples, effort, cfg.ACCELERATE)
    if not objective.fast:
        return feed
    fitting = sum((*plan.canvas, plan.slots) in objective.fast for plan in upcoming) / len(upcoming)
    if fitting < 0.9:
        log.warning(
            f"Only {fitting:.0%} of the batches have one of those shapes; the others take the "
            "plain way. DATALOADER.CANVASES 3 pads all to a few."
        )
    return replace(feed, planner=slotted)
