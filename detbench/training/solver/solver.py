"""SGD with clipping and loss scaling. It decides on the device, so the host never waits."""

from typing import Any

import torch
from torch import Tensor, nn
from yacs.config import CfgNode

_FIRST_SCALE, _GROWTH_PERIOD = 2.0**14, 1000


class Solver:
    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        *,
        momentum: float,
        weight_decay: float,
        bias_decay: float,
        bias_lr_factor: float,
        clip_norm: float,
        norm_type: float,
        scale_loss: bool,
    ) -> None:
        """`clip_norm` 0 is off. `scale_loss` keeps fp16's gradients from underflowing."""
        self.parameters = parameters
        self.clip_norm, self.norm_type, self.scale_loss = clip_norm, norm_type, scale_loss
        groups = [
            {
                "params": [x for name, x in parameters.items() if ("bias" in name) == biases],
                "weight_decay": decay,
                "lr_factor": factor,
            }
            for biases, decay, factor in (
                (False, weight_decay, 1),
                (True, bias_decay, bias_lr_factor),
            )
        ]
        self.sgd = torch.optim.SGD(groups, lr=0, momentum=momentum, fused=True)
        # Left to itself, fused SGD keeps uninitialised momentum if its first step is skipped.
        self.momenta = {name: torch.zeros_like(x) for name, x in parameters.items()}
        for name, parameter in parameters.items():
            self.sgd.state[parameter]["momentum_buffer"] = self.momenta[name]
        device = next(iter(parameters.values())).device
        self.loss_scale = torch.full((), _FIRST_SCALE if scale_loss else 1.0, device=device)
        self.good_steps = torch.zeros((), device=device)

    def update(self, lr: float) -> Tensor:
        """Apply and clear the gradients, unless they are not finite. Return their norm."""
        gradients = [x.grad for x in self.parameters.values() if x.grad is not None]
        norm = nn.utils.get_total_norm(gradients, self.norm_type) / self.loss_scale
        failed, divisor = ~norm.isfinite(), self.loss_scale
        if self.clip_norm:  # As `clip_grad_norm_` does, but within the update's own pass.
            divisor = divisor * ((norm + 1e-6) / self.clip_norm).clamp(min=1)
        for group in self.sgd.param_groups:
            group["lr"] = lr * group["lr_factor"]
        scaled = self.clip_norm or self.scale_loss
        vars(self.sgd).update(found_inf=failed.float(), grad_scale=divisor if scaled else None)
        self.sgd.step()
        self.sgd.zero_grad()
        if self.scale_loss:
            self.good_steps = (self.good_steps + 1) * ~failed
            growth = 1 + (self.good_steps % _GROWTH_PERIOD == 0).float()
            self.loss_scale = (self.loss_scale * growth.masked_fill(failed, 0.5)).clamp(min=1)
        return norm

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"momentum": {name: x.cpu() for name, x in self.momenta.items()}}
        if self.scale_loss:
            state |= {"loss_scale": self.loss_scale.item(), "good_steps": self.good_steps.item()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state alone: settings always come from the config."""
        for name, momentum in self.momenta.items():
            if name in state["momentum"]:
                momentum.copy_(state["momentum"][name])  # A copy keeps the parameter's layout.
        if self.scale_loss and "loss_scale" in state:
            self.loss_scale.fill_(state["loss_scale"])
            self.good_steps.fill_(state["good_steps"])


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: x for name, x in model.named_parameters() if x.requires_grad}


def build_solver(cfg: CfgNode, model: nn.Module, dtype: torch.dtype) -> Solver:
    node = cfg.SOLVER
    return Solver(
        trainable(model),
        momentum=node.MOMENTUM,
        weight_decay=node.WEIGHT_DECAY,
        bias_decay=node.WEIGHT_DECAY_BIAS,
        bias_lr_factor=node.BIAS_LR_FACTOR,
        clip_norm=node.CLIP_GRAD_NORM,
        norm_type=node.CLIP_GRAD_NORM_TYPE,
        scale_loss=dtype == torch.float16,
    )
