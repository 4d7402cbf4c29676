"""Everything that precedes the first step. It checks all input, and writes nothing."""

from dataclasses import dataclass
from functools import partial

import torch

from detbench import distributed
from detbench.assembly.calibration import calibrate
from detbench.assembly.consistency import warn_of_idle_keys
from detbench.assembly.halves import with_legacy_classes
from detbench.assembly.model import load_for
from detbench.assembly.resolve import (
    follow_classes,
    follow_epochs,
    follow_keypoints,
    follow_weights,
)
from detbench.config.batch_size import check_batch_size
from detbench.config.node import Config
from detbench.console import log
from detbench.data.build import build_datasets, build_train_loader, build_training_set
from detbench.data.dataset import Dataset, class_names
from detbench.data.loader.batches import TrainLoader
from detbench.data.survey import anchor_fit, note_shared_images
from detbench.errors import InputError
from detbench.evaluation.loop import check_test_set
from detbench.modeling.build import build_detector
from detbench.modeling.detector import GeneralizedRCNN
from detbench.runs.checkpoint import Checkpoint
from detbench.runs.resume import resumed_config
from detbench.runtime.device import DevicePolicy
from detbench.runtime.precision import dtype_name, training_dtype
from detbench.training.fast_path import choose_upload, prepare_fast_path
from detbench.training.health.monitor import HealthMonitor
from detbench.training.health.norm_report import (
    check_synchronisation,
    report_norms,
    warn_of_blank_parts,
)
from detbench.training.losses import LossModule
from detbench.training.solver.schedule import Schedule, build_schedule
from detbench.training.solver.solver import build_solver
from detbench.training.step import Step
from detbench.weights.read import read_weights
from detbench.weights.record import Weights
from detbench.workflows.agreement import check_same_data, check_same_start


@dataclass
class Run:
    cfg: Config  # resolved
    policy: DevicePolicy
    model: GeneralizedRCNN
    step: Step
    feed: TrainLoader
    test_sets: list[Dataset]
    start: int  # steps already taken
    schedule: Schedule
    health: HealthMonitor

    @property
    def classes(self) -> list[str]:
        return self.feed.make_batch.dataset.classes

    def close(self) -> None:
        """Free the CUDA graphs. This must precede the end of the process group."""
        self.step.objective.fast.release()


def set_up(
    cfg: Config, policy: DevicePolicy, checkpoint: Checkpoint | None, *, testing: bool
) -> Run:
    device = policy.device
    cfg, dtype = _choose_precision(cfg, device, checkpoint)
    images_per_pass = check_batch_size(cfg, distributed.world_size())
    warn_of_idle_keys(cfg)
    train_sets, test_sets, classes = _open_data(cfg, testing=testing)
    cfg, weights = _follow_start(cfg, checkpoint, train_sets[0], classes)
    # A legacy run may have had more outputs than classes.
    outputs = (checkpoint.weights.class_count or 0) if checkpoint else 0
    cfg = follow_classes(cfg, len(classes), "the training data", outputs)
    if cfg.DATALOADER.CANVASES < 0:
        cfg = cfg.deriving({"DATALOADER.CANVASES": policy.canvases})
    examples = build_training_set(cfg, train_sets, classes)
    examples.check()
    cfg = follow_keypoints(cfg, len(examples.mirror), "the training data")
    cfg = follow_epochs(cfg, len(examples))
    log.info(f"Training data: {examples.summary()}")
    feed = build_train_loader(cfg, examples, pin=policy.pin_memory)
    canvases = ", ".join(f"{h}x{w}" for h, w in feed.sampler.canvases) or "their largest image"
    log.info(f"Batches are padded to {canvases}: {feed.sampler.padding():.0%} of their pixels")

    model, start, loaded = build_detector(cfg), checkpoint.iteration if checkpoint else 0, []
    if weights:
        loaded = load_for(cfg, model, weights, classes=classes, whole=bool(checkpoint)).loaded
    _warn_about_data(model, feed, test_sets)
    check_same_start(model, start)
    model.to(device).train()
    report_norms(model, images_per_pass)
    check_synchronisation(model, device)
    hazards = warn_of_blank_parts(model, loaded)
    solver = build_solver(cfg, model, dtype)
    if checkpoint:
        solver.load_state_dict(checkpoint.solver_state(list(solver.parameters)))
        log.info(f"Resuming from {checkpoint.path}, at iteration {start}")
    elif weights:
        hazards |= calibrate(cfg, model, weights, partial(feed, 0))

    objective = LossModule(model, device, dtype)
    steps = range(start, cfg.SOLVER.MAX_ITER)
    feed = prepare_fast_path(cfg.ACCELERATE, policy, objective, feed, steps)
    upload = choose_upload(cfg.ACCELERATE, policy, feed)
    step = Step(objective, solver, upload, allow_unused=cfg.SOLVER.ALLOW_UNUSED_PARAMETERS)
    limits = {"clip_norm": cfg.SOLVER.CLIP_GRAD_NORM, "patience": cfg.SOLVER.DEAD_RUN_PATIENCE}
    schedule = build_schedule(cfg)
    health = HealthMonitor(schedule, hazards, **limits)
    if checkpoint and "health" in checkpoint.content:
        health.load_state_dict(checkpoint.content["health"])
    return Run(cfg, policy, model, step, feed, test_sets, start, schedule, health)


def _open_data(cfg: Config, *, testing: bool) -> tuple[list[Dataset], list[Dataset], list[str]]:
    testing = testing or bool(cfg.SOLVER.TEST_PERIOD or cfg.SOLVER.EARLY_TEST)
    train_sets, test_sets = build_datasets(cfg, train=True, test=testing)
    check_same_data(training=train_sets, test=test_sets)
    if cfg.SOLVER.EARLY_STOP and not test_sets:
        raise InputError("SOLVER.EARLY_STOP needs DATASETS.TEST, or DATASETS.VAL_FRACTION.")
    return train_sets, test_sets, class_names(train_sets)


def _warn_about_data(model: GeneralizedRCNN, feed: TrainLoader, test_sets: list[Dataset]) -> None:
    """The cheap part of `detbench check`."""
    examples = feed.make_batch.dataset
    for dataset in test_sets:
        check_test_set(dataset, examples.classes, model)
    if test_sets:
        note_shared_images(examples.datasets, test_sets, by_content=False)
    for dataset in {id(x.annotations.problems): x for x in examples.datasets + test_sets}.values():
        dataset.annotations.log_problems()  # The parts of a split have one list of problems.
    if advice := anchor_fit(examples, feed.sampler, model.rpn.anchor_generator.shapes()).advice:
        log.warning(advice)


def _follow_start(
    cfg: Config, checkpoint: Checkpoint | None, dataset: Dataset, classes: list[str]
) -> tuple[Config, Weights | None]:
    """Return the weights to start from, if any, and the config that they complete."""
    if checkpoint:
        return resumed_config(cfg, checkpoint, classes), checkpoint.weights
    if not cfg.MODEL.WEIGHT:
        return cfg, None
    weights = with_legacy_classes(read_weights(cfg.MODEL.WEIGHT), dataset.annotations)
    return follow_weights(cfg, weights), weights


def _choose_precision(
    cfg: Config, device: torch.device, checkpoint: Checkpoint | None
) -> tuple[Config, torch.dtype]:
    """Return the step's precision, and a config that hands it on to the checkpoints."""
    begun_in = None
    if checkpoint:
        stored = checkpoint.config
        begun_in = stored.DTYPE if stored else "auto"
    dtype = training_dtype(cfg.DTYPE, device, begun_in)
    return cfg.deriving({"DTYPE": dtype_name(dtype)}), dtype
