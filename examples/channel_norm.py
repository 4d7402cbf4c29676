"""A norm of your own: layer norm over each pixel's channels, as in ConvNeXt.

detbench demo PLUGINS examples/channel_norm.py MODEL.FPN.NORM_FUNC ChannelNorm
"""

from torch import Tensor, nn

from detbench import NORM_FUNC


@NORM_FUNC.register("ChannelNorm")
class ChannelNorm(nn.LayerNorm):
    """Made as `ChannelNorm(channels)`, and called on [N, C] or [N, C, H, W]."""

    # Taking `valid`, which marks the real RoIs among padding, keeps a head on the fast path.
    # No statistic here mixes rows, so there is nothing to do with it.
    def forward(self, x: Tensor, valid: Tensor | None = None) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)
