"""Muon (Jordan et al., 2024): momentum, orthogonalised for each weight matrix.

A layer that starts at random then learns in all directions at once, not just in the few that
dominate its gradient. torch's own Muon takes no convolutions, and cannot skip a step on the device.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from detbench.training.solver.groups import ParamGroup, is_vector_or_embedding

# Each Newton-Schulz iteration maps a singular value s to a s + b s^3 + c s^5.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# Iterations run on the small Gram matrix, which is computed anew for each of these rounds. In
# longer rounds, its rounding errors could grow without bound.
_ITERATIONS_PER_ROUND = {torch.float32: (2, 3), torch.bfloat16: (2, 2, 1)}
_UPDATE_RMS = 0.4  # in units of the rate, so that one rate suits this and AdamW
_EPSILON = 1e-20

# The hidden layers of the built-in parts, outside the pretrained body.
_PARTS = (
    "backbone.adapter.",
    "backbone.fpn.",
    "rpn.",
    *(f"roi_heads.{head}." for head in ("box", "box_stages", "mask", "keypoint")),
)
_OUTPUT_LAYERS = (
    "cls_logits",
    "cls_score",
    "bbox_pred",
    "iou_pred",
    "mask_fcn_logits",
    "kps_score_lowres",
)


def is_hidden_matrix(name: str, parameter: nn.Parameter) -> bool:
    """Tell whether Muon updates this parameter. AdamW takes the rest."""
    is_output = name.split(".")[-2] in _OUTPUT_LAYERS
    is_matrix = not is_vector_or_embedding(name, parameter)
    return is_matrix and name.startswith(_PARTS) and not is_output


def orthogonalised(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Bring the singular values of [N, rows, columns] matrices near 1, and keep their vectors.

    Args:
        dtype: the precision of the result, and of the large products, which take most of the time.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, dtype).mT
    a, b, c = _COEFFICIENTS
    x = (matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + _EPSILON)).to(dtype)
    identity = torch.eye(x.shape[1], device=x.device)
    for iterations in _ITERATIONS_PER_ROUND[dtype]:
        gram = (x @ x.mT).float()
        product = torch.baddbmm(gram, gram, gram, beta=b, alpha=c) + a * identity
        factor = product
        for _ in range(iterations - 1):
            gram = factor @ gram @ factor
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c) + a * identity
            product = factor @ product
        x = product.to(dtype) @ x
    return x


class Muon(torch.optim.Optimizer):
    """Reads `grad_scale` and `found_inf` as torch's fused optimizers do."""

    grad_scale: Tensor | None
    found_inf: Tensor

    def __init__(self, groups: list[ParamGroup], *, momentum: float, dtype: torch.dtype) -> None:
        """`dtype` is the run's precision. fp16 has too little range, so fp32 stands in for it."""
        self._dtype = dtype if dtype in _ITERATIONS_PER_ROUND else torch.float32
        # Matrices of one shape form a group, and are updated together.
        by_shape = []
        for group in groups:
            members = defaultdict(list)
            for parameter in group["params"]:
                members[parameter.shape].append(parameter)
            by_shape += [{**group, "params": parameters} for parameters in members.values()]
        super().__init__(by_shape, {"lr": 0.0, "momentum": momentum})
        self._momenta = []
        for shape_group in self.param_groups:
            momenta = torch.zeros_like(torch.stack(shape_group["params"]).detach()).contiguous()
            self._momenta.append(momenta.flatten(2))
            for parameter, buffer in zip(shape_group["params"], momenta, strict=True):
                self.state[parameter]["muon_momentum"] = buffer

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        is_taken = self.found_inf == 0
        for group, momenta in zip(self.param_groups, self._momenta, strict=True):
            parameters = group["params"]
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
            gradient = torch.stack(gradients).flatten(2)
            if self.grad_scale is not None:
                gradient /= self.grad_scale
            gradient = torch.where(is_taken, gradient, momenta)  # The momentum then stays.
            momenta.lerp_(gradient, 1 - group["momentum"])
            lookahead = gradient.lerp_(momenta, group["momentum"])  # Nesterov's
            direction = orthogonalised(lookahead, self._dtype).float()

            rate = group["lr"] * is_taken
            direction *= -rate * _UPDATE_RMS * max(direction.shape[1:]) ** 0.5
            torch._foreach_mul_(parameters, 1 - rate * group["weight_decay"])
            torch._foreach_add_(
                parameters, direction.unflatten(2, parameters[0].shape[1:]).unbind()
            )
