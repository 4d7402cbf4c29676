"""Joins a body to the neck that turns its stages into feature maps."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from detbench.errors import InputError
from detbench.modeling.backbone.adapters import Adapter
from detbench.structures import Pyramid


@dataclass(frozen=True)
class BodySpec:
    """What the rest of the model needs to know about a body.

    It is kept beside the module, because a wrapper would change the names of the tensors.
    """

    channels: tuple[int, ...]  # of each output, from fine to coarse
    strides: tuple[int, ...]  # of each output. For an FPN without an adapter, they double up to 32.
    stages: dict[str, nn.Module]  # input first, under the names that the log shows
    # For layer decay: how many layers follow a module, by its path in the body.
    depths: dict[str, int] = field(default_factory=dict)
    takes_image_sizes: bool = False  # `forward` also gets the [B, 2] sizes before padding.
    is_plugin: bool = False  # Its outputs are checked, and the fast mode needs its `fixed_shapes`.

    def depth_of(self, parameter_name: str) -> int:
        """Return the depth of the innermost listed module that holds a parameter, or else 0."""
        path = parameter_name
        while path and path not in self.depths:
            path = path.rpartition(".")[0]
        return self.depths.get(path, 0)


class Backbone(nn.Module):
    """Returns the FPN's levels or, without an FPN, the body's last output."""

    def __init__(
        self,
        body: nn.Module,
        body_spec: BodySpec,
        fpn: nn.Module | None,
        adapter: Adapter | None = None,
    ) -> None:
        super().__init__()
        self.body = body
        self.body_spec = body_spec
        self.adapter = adapter
        self.fpn = fpn
        self.out_channels: int = getattr(fpn, "out_channels", body_spec.channels[-1])

    def forward(self, images: Tensor, sizes: Tensor) -> list[Tensor]:
        """Take [B, 3, H, W] images, whose sizes before padding are [B, 2]."""
        features = self.run_body(images, sizes)
        if self.adapter is not None:
            features = self.adapter(images, features)
        if self.fpn is None:
            return [features[-1]]
        return self.fpn(features)

    def pyramid(
        self, images: Tensor, sizes: Tensor, body_features: Tensor | None = None
    ) -> Pyramid:
        """Return all that the heads take. Only a lean backbone can be given `body_features`."""
        return Pyramid.of(self(images, sizes))

    def run_body(self, images: Tensor, sizes: Tensor) -> list[Tensor]:
        outputs = (
            self.body(images, sizes) if self.body_spec.takes_image_sizes else self.body(images)
        )
        features = list(outputs.values() if isinstance(outputs, dict) else outputs)
        if self.body_spec.is_plugin and not torch.compiler.is_compiling():
            self._check_against_spec(features, image_width=images.shape[3])
        return features

    def _check_against_spec(self, features: list[Tensor], *, image_width: int) -> None:
        """Refuse other channels or strides than declared, which would misplace anchors and RoIs."""
        actual = []
        for x in features:
            stride = 2 ** round(math.log2(image_width / x.shape[-1]))
            actual.append((x.shape[1], stride))
        expected = list(zip(self.body_spec.channels, self.body_spec.strides, strict=True))
        if actual != expected:
            raise InputError(
                f"The backbone's (channels, stride) are {actual}. Make them {expected}."
            )
