"""What all built-in norms assume: input is [N, C, ...], with 2 to 5 dimensions."""

from torch import Tensor

from detbench.errors import InputError


def check_channels(x: Tensor, channels: int) -> None:
    """Refuse input that does not have this many channels on axis 1."""
    if x.dim() < 2 or x.shape[1] != channels:
        actual = f"{x.shape[1]} channels" if x.dim() > 1 else "no channel axis"
        raise InputError(
            f"This norm was built for {channels} channels, but its input {list(x.shape)} has "
            f"{actual}. Build it with the width of the layer before it, and put channels on axis 1."
        )


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Shape [C] values to broadcast against x."""
    spatial_axes = [1] * (x.dim() - 2)
    return values.view(-1, *spatial_axes)


def pooled_axes(x: Tensor) -> tuple[int, ...]:
    """Return the axes that batch statistics are taken over."""
    return (0, *range(2, x.dim()))
