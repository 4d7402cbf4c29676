"""Builds the solver and the schedule from a config. Only this module chooses the optimizer."""

from typing import NamedTuple

import torch
from torch import nn

from detbench.config.node import Config
from detbench.training.solver import sgd
from detbench.training.solver.groups import parameter_groups, trainable_parameters
from detbench.training.solver.loss_scaler import LossScaler
from detbench.training.solver.schedule import Schedule
from detbench.training.solver.solver import GradientClip, Solver


class SolverExpectations(NamedTuple):
    """What is normal for the optimizer. The health checks and their advice go by it."""

    grace_steps: int  # A run that has learnt nothing by then may be called dead.
    usual_lr: float  # for this batch size


def build_solver(cfg: Config, model: nn.Module, dtype: torch.dtype) -> Solver:
    groups = parameter_groups(
        model,
        weight_decay=cfg.SOLVER.WEIGHT_DECAY,
        bias_decay=cfg.SOLVER.WEIGHT_DECAY_BIAS,
        bias_lr_factor=cfg.SOLVER.BIAS_LR_FACTOR,
    )
    device = next(model.parameters()).device
    return Solver(
        sgd.make_optimizer(groups, momentum=cfg.SOLVER.MOMENTUM),
        trainable_parameters(model),
        clip=GradientClip(cfg.SOLVER.CLIP_GRAD_NORM, cfg.SOLVER.CLIP_GRAD_NORM_TYPE),
        loss_scaler=LossScaler(device) if dtype == torch.float16 else None,
    )


def build_expectations(cfg: Config) -> SolverExpectations:
    return SolverExpectations(
        grace_steps=sgd.grace_steps(build_schedule(cfg)),
        usual_lr=sgd.usual_lr(cfg.SOLVER.IMS_PER_BATCH),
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
