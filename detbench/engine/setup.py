"""Everything that precedes the first step. It checks all input, and writes nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import torch

from detbench import distributed
from detbench.config.node import Config
from detbench.config.plugins import import_plugins
from detbench.config.resolve import follow_classes, follow_weights
from detbench.console import log
from detbench.data.build import build_batch_maker, build_planner
from detbench.data.dataset import Dataset, open_datasets
from detbench.data.loader import BatchMaker, prefetch
from detbench.data.planner import Planner
from detbench.data.training_set import TrainingSet
from detbench.engine.accelerate import accelerate, choose_effort, commonest_shapes, object_slots
from detbench.engine.checkpoint import Checkpoint, newest_checkpoint, read_checkpoint
from detbench.engine.device import choose_dtype
from detbench.engine.models import load_for, with_legacy_classes
from detbench.engine.objective import Objective
from detbench.engine.solver import build_solver
from detbench.engine.step import Step
from detbench.errors import InputError
from detbench.evaluation.loop import check_classes
from detbench.modeling.build import build_detector
from detbench.modeling.detector import GeneralizedRCNN
from detbench.ops.geometry import GEOMETRIES
from detbench.structures import Batch
from detbench.weights.read import read_weights

_CANVASES_ON_GPU = 3


@dataclass
class Run:
    cfg: Config  # resolved
    model: GeneralizedRCNN
    step: Step
    planner: Planner
    make_batch: BatchMaker
    test_sets: list[Dataset]
    start: int  # steps already taken

    @property
    def classes(self) -> list[str]:
        return self.make_batch.examples.classes

    def batches(self, steps: int) -> Iterator[Batch]:
        """Yield this rank's share of the next batches."""
        share = distributed.rank(), distributed.world_size()
        plans = (plan.share(*share) for plan in islice(self.planner.plans(self.start), steps))
        pin = self.step.objective.device.type == "cuda"
        return prefetch(self.make_batch, plans, workers=self.cfg.DATALOADER.NUM_WORKERS, pin=pin)


def set_up(cfg: Config, device: torch.device, *, testing: bool, resume: bool = True) -> Run:
    dtype = choose_dtype(cfg.DTYPE, device)
    _check_batch_size(cfg.SOLVER.IMS_PER_BATCH)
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
    cfg = follow_classes(cfg, len(classes), "the training data")
    cfg = _fix_canvases(cfg, device, checkpoint)
    examples = TrainingSet(
        train_sets, classes, GEOMETRIES[cfg.MODEL.GEOMETRY], masks=cfg.MODEL.MASK_ON
    )
    for dataset in train_sets + test_sets:
        dataset.annotations.log_problems()
    log.info(f"Training data: {examples.summary()}")

    model = build_detector(cfg)
    if weights:
        load_for(cfg, model, weights, classes=classes, whole=checkpoint is not None)
    model.to(device).train()
    solver, start = build_solver(cfg, model, dtype), 0
    if checkpoint:
        solver.load_state_dict(checkpoint.solver_state(list(solver.parameters)))
        start = checkpoint.iteration
        log.info(f"Resuming from {checkpoint.path}, at iteration {start}")

    objective, make_batch = Objective(model, device, dtype), build_batch_maker(cfg, examples)
    planner = _speed_up(cfg, objective, build_planner(cfg, examples), make_batch, start)
    return Run(cfg, model, Step(objective, solver), planner, make_batch, test_sets, start)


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


def _speed_up(
    cfg: Config, objective: Objective, planner: Planner, make_batch: BatchMaker, start: int
) -> Planner:
    """Prepare the fast way if it is wanted, and return a planner whose batches fit it."""
    steps = cfg.SOLVER.MAX_ITER - start
    if steps <= 0:
        return planner
    slotted = replace(planner, least_slots=object_slots(planner.object_counts))
    upcoming = list(islice(slotted.plans(start), min(steps, 1000)))
    plans = commonest_shapes(upcoming, len(planner.canvases) or 2)
    if effort := choose_effort(cfg.ACCELERATE, objective, upcoming, len(plans), steps):
        share = distributed.rank(), distributed.world_size()
        examples = [make_batch(plan.share(*share)).to(objective.device) for plan in plans]
        accelerate(objective, examples, effort, cfg.ACCELERATE)
    if not objective.fast:
        return planner
    fitting = sum((*plan.canvas, plan.slots) in objective.fast for plan in upcoming) / len(upcoming)
    if fitting < 0.9:
        log.warning(
            f"Only {fitting:.0%} of the batches have one of those shapes; the others take the "
            "plain way. DATALOADER.CANVASES 3 pads all to a few."
        )
    return slotted
