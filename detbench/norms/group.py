"""Group norm."""

import torch
from torch import Tensor, nn

from detbench.errors import InputError
from detbench.norms.layout import check_channels


class GroupNorm(nn.GroupNorm):
    """Normalises each row by itself, so padded rows need no mask."""

    def __init__(
        self, channels: int, *, groups: int = 32, channels_per_group: int = -1, eps: float = 1e-5
    ) -> None:
        by_width = channels_per_group > 0
        key, divisor = ("DIM_PER_GP", channels_per_group) if by_width else ("NUM_GROUPS", groups)
        if divisor < 1 or channels % divisor:
            raise InputError(
                f"GroupNorm cannot split {channels} channels with MODEL.GROUP_NORM.{key} "
                f"{divisor}. Set it to a number that divides the width of every normalised layer."
            )
        super().__init__(channels // divisor if by_width else divisor, channels, eps)

    def forward(self, x: Tensor, valid: Tensor | None = None) -> Tensor:
        check_channels(x, self.num_channels)
        return torch.group_norm(x, self.num_groups, self.weight, self.bias, self.eps).to(x.dtype)
