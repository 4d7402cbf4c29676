"""Builds the solver and the schedule from a config. Only this module chooses the optimizer."""

from typing import NamedTuple

import torch

from detbench.config.node import Config
from detbench.modeling.detector import GeneralizedRCNN
from detbench.training.solver import adamw, sgd
from detbench.training.solver.groups import (
    is_named_bias,
    is_vector_or_embedding,
    parameter_groups,
    trainable_parameters,
)
from detbench.training.solver.loss_scaler import LossScaler
from detbench.training.solver.schedule import Schedule
from detbench.training.solver.solver import GradientClip, Solver

_OPTIMIZERS = {"sgd": sgd, "adamw": adamw}


class SolverExpectations(NamedTuple):
    """What is normal for the optimizer. The health checks and their advice go by it."""

    grace_steps: int  # A run that has learnt nothing by then may be called dead.
    usual_lr: float  # for this batch size


def build_solver(cfg: Config, model: GeneralizedRCNN, dtype: torch.dtype) -> Solver:
    node = cfg.SOLVER
    is_sgd = node.OPTIMIZER == "sgd"
    depth_of = model.backbone.body_spec.depth_of
    groups = parameter_groups(
        model,
        weight_decay=node.WEIGHT_DECAY,
        bias_decay=node.WEIGHT_DECAY_BIAS,
        bias_lr_factor=node.BIAS_LR_FACTOR if is_sgd else 1,
        is_bias=is_named_bias if is_sgd else is_vector_or_embedding,
        body_lr_factor=lambda name: node.BODY_LR_FACTOR * node.LAYER_DECAY ** depth_of(name),
    )
    device = model.device
    return Solver(
        _OPTIMIZERS[node.OPTIMIZER].make_optimizer(groups, momentum=node.MOMENTUM),
        trainable_parameters(model),
        clip=GradientClip(cfg.SOLVER.CLIP_GRAD_NORM, cfg.SOLVER.CLIP_GRAD_NORM_TYPE),
        loss_scaler=LossScaler(device) if dtype == torch.float16 else None,
    )


def build_expectations(cfg: Config) -> SolverExpectations:
    optimizer = _OPTIMIZERS[cfg.SOLVER.OPTIMIZER]
    schedule = build_schedule(cfg)
    return SolverExpectations(
        grace_steps=max(schedule.steps_to_reach(optimizer.LR_SUM_TO_LEARN), schedule.warmup_steps),
        usual_lr=optimizer.usual_lr(cfg.SOLVER.IMS_PER_BATCH),
    )


def build_schedule(cfg: Config) -> Schedule:
    solver = cfg.SOLVER
    # A milestone below 1 is a share of the run.
    milestones = [round(step * solver.MAX_ITER) if step < 1 else step for step in solver.STEPS]
    return Schedule(
        base_lr=solver.BASE_LR,
        max_iter=solver.MAX_ITER,
        warmup_steps=solver.WARMUP_ITERS,
        warmup_factor=solver.WARMUP_FACTOR,
        linear_warmup=solver.WARMUP_METHOD == "linear",
        cosine=solver.LR_DECAY == "cosine",
        milestones=tuple(milestones),
        gamma=solver.GAMMA,
    )
