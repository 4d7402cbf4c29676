"""The lean backbone: a narrow neck from stride 8, on a body that may run outside the step.

B: images. V: the values of all the body's maps for one canvas.
"""

from collections import defaultdict
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detbench.modeling.backbone.adapters import Adapter, halving
from detbench.modeling.backbone.base import Backbone, BodySpec
from detbench.modeling.layers import conv, with_norm
from detbench.norms.registry import NormFactory
from detbench.ops.convolution import compute_dtype
from detbench.runtime.device import laid_out
from detbench.structures import FeatureMap, Pyramid

LEAN_STRIDES = (8, 16, 32)
DETAIL_CHANNELS = 32
STORED_DTYPE = torch.float16

_DETAIL_STRIDE = 4
_STEM_CHANNELS = 64  # at stride 8


def channels_by_stride(spec: BodySpec) -> dict[int, int]:
    """Return the width of each map that the neck takes. A ViT's outputs together make one."""
    channels: dict[int, int] = defaultdict(int)
    for width, stride in zip(spec.channels, spec.strides, strict=True):
        if stride in LEAN_STRIDES:
            channels[stride] += width
    return dict(channels)


class LeanNeck(nn.Module):
    """Makes P3 to P5 from the body's maps. A small stem adds the detail that a body loses."""

    def __init__(
        self, in_channels: dict[int, int], out_channels: int, *, norm: NormFactory | None
    ) -> None:
        """`in_channels` gives the width of the body's map at each stride that it has."""
        super().__init__()
        self.out_channels = width = out_channels
        self.stem4 = nn.Sequential(halving(3, 16), halving(16, DETAIL_CHANNELS))
        self.stem8 = halving(DETAIL_CHANNELS, _STEM_CHANNELS)
        layers = {
            "lateral3": conv(_STEM_CHANNELS + in_channels.get(8, 0), width, 1),
            # Half of its channels make P4. The others go straight to P3.
            "lateral4": conv(in_channels[16], 2 * width, 1),
            "layer3": conv(width, width, 3),
            "layer4": conv(width, width, 3),
            "layer5": conv(width, width, 3, stride=2),
        }
        if 32 in in_channels:
            layers["lateral5"] = conv(in_channels[32], width, 1)
        self.blocks = nn.ModuleDict({name: with_norm(x, norm) for name, x in layers.items()})
        # A cell at stride 16 says something else of each of its four quarters.
        self.quarters = conv(2 * width, 4 * width, 1)

    def forward(self, images: Tensor, maps: dict[int, Tensor]) -> tuple[list[Tensor], Tensor]:
        """Return the levels from fine to coarse, and the stem's map at stride 4."""
        blocks = self.blocks
        detail = self.stem4(images)
        finest = self.stem8(detail)
        if 8 in maps:
            finest = torch.cat([finest, maps[8]], 1)
        mixed = blocks["lateral4"](maps[16])
        coarse, fine = mixed.chunk(2, 1)
        p4 = blocks["layer4"](laid_out(coarse)).relu()
        p5 = blocks["layer5"](p4).relu()
        if 32 in maps:
            p5 = p5 + blocks["lateral5"](maps[32])
        p4 = p4 + _doubled(p5)
        quarters = laid_out(F.pixel_shuffle(self.quarters(mixed), 2))
        merged = _doubled(fine + p4) + quarters / 2 + blocks["lateral3"](finest)
        p3 = blocks["layer3"](merged).relu()
        return [p3, p4, p5], detail


class LeanBackbone(Backbone):
    """A body and a `LeanNeck`. If the body is frozen, the caller may bring its features."""

    def __init__(
        self, body: nn.Module, body_spec: BodySpec, neck: LeanNeck, adapter: Adapter | None = None
    ) -> None:
        super().__init__(body, body_spec, neck, adapter)
        self.map_channels = channels_by_stride(body_spec)
        self.has_frozen_body = not any(p.requires_grad for p in body.parameters())

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.has_frozen_body:  # A plug-in's may not see to that itself.
            self.body.eval()
        return self

    def forward(self, images: Tensor, sizes: Tensor) -> list[Tensor]:
        return self.pyramid(images, sizes).levels

    def pyramid(
        self, images: Tensor, sizes: Tensor, body_features: Tensor | None = None
    ) -> Pyramid:
        assert self.fpn is not None
        if body_features is None or body_features.numel() == 0:
            maps = self.body_maps(images, sizes)
        else:
            maps = self.unpack(body_features, (images.shape[2], images.shape[3]))
        maps = {stride: x.to(compute_dtype(images)) for stride, x in maps.items()}
        if self.adapter is not None:
            maps = dict(zip(maps, self.adapter(images, list(maps.values())), strict=True))
        levels, detail = self.fpn(images, maps)
        last_stride = max(maps)
        last_output = maps[last_stride][:, -self.body_spec.channels[-1] :]
        return Pyramid.of(levels)._replace(
            detail=FeatureMap(detail, _DETAIL_STRIDE),
            semantics=FeatureMap(last_output, last_stride),
        )

    def body_maps(self, images: Tensor, sizes: Tensor) -> dict[int, Tensor]:
        """Run the body, and return its map at each stride.

        A frozen body's are rounded as for storing, so that it makes no difference where they
        come from.
        """
        outputs = list(zip(self.run_body(images, sizes), self.body_spec.strides, strict=True))
        maps = {
            stride: laid_out(torch.cat([x for x, own in outputs if own == stride], 1))
            for stride in self.map_channels
        }
        if not self.has_frozen_body:
            return maps
        limit = torch.finfo(STORED_DTYPE).max
        return {s: x.float().clamp(-limit, limit).to(STORED_DTYPE) for s, x in maps.items()}

    def map_lengths(self, canvas: tuple[int, int]) -> list[int]:
        """Return the number of values in each of the body's maps for one canvas."""
        height, width = canvas
        return [(height // s) * (width // s) * c for s, c in self.map_channels.items()]

    def unpack(self, body_features: Tensor, canvas: tuple[int, int]) -> dict[int, Tensor]:
        """View [B, V] values as the body's maps. They lie map by map, with channels last."""
        height, width = canvas
        parts = body_features.split(self.map_lengths(canvas), 1)
        return {
            stride: part.unflatten(1, (height // stride, width // stride, -1)).permute(0, 3, 1, 2)
            for stride, part in zip(self.map_channels, parts, strict=True)
        }


def _doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear")
