"""Group norm, split by a number of groups or by their width."""

import torch
from torch import Tensor, nn

from detbench.errors import InputError
from detbench.norms.layout import check_channels


class GroupNorm(nn.GroupNorm):
    """Normalises each row by itself, so padded rows need no mask.

    A positive `channels_per_group` takes precedence over `groups`.
    """

    def __init__(
        self, channels: int, *, groups: int = 32, channels_per_group: int = -1, eps: float = 1e-5
    ) -> None:
        if channels_per_group > 0:
            _check_divides(channels, channels_per_group, key="DIM_PER_GP")
            groups = channels // channels_per_group
        else:
            _check_divides(channels, groups, key="NUM_GROUPS")
        super().__init__(groups, channels, eps)

    def forward(self, x: Tensor, valid: Tensor | None = None) -> Tensor:
        check_channels(x, self.num_channels)
        return torch.group_norm(x, self.num_groups, self.weight, self.bias, self.eps).to(x.dtype)


def _check_divides(channels: int, divisor: int, *, key: str) -> None:
    if divisor < 1 or channels % divisor:
        raise InputError(
            f"GroupNorm cannot split {channels} channels with MODEL.GROUP_NORM.{key} "
            f"{divisor}. Set it to a number that divides the width of every normalised layer."
        )
