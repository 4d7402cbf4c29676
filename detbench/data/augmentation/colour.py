"""Varies an image's brightness, contrast, saturation and hue."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image
from torchvision.transforms import functional as transforms

from detbench.data.images.resize import Pixels


class _Adjustment(NamedTuple):
    """One of torchvision's colour functions, and the range that its factor is drawn from."""

    apply: Callable[[Image.Image, float], Image.Image]
    min_factor: float
    max_factor: float


@dataclass(frozen=True)
class ColourJitter:
    """torchvision's `ColorJitter`, drawing from a given seed instead of the global generator."""

    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0

    def __call__(self, pixels: Pixels, seed: int) -> Pixels:
        """Apply the adjustments in a random order, each with a random factor."""
        adjustments = self._adjustments()
        if not adjustments:
            return pixels
        rng = np.random.default_rng(seed)
        image = Image.fromarray(pixels)
        for index in rng.permutation(len(adjustments)):
            adjustment = adjustments[index]
            factor = rng.uniform(adjustment.min_factor, adjustment.max_factor)
            image = adjustment.apply(image, factor)
        return np.asarray(image)

    def _adjustments(self) -> list[_Adjustment]:
        """List the adjustments whose strength is not 0."""
        adjustments = []
        for function, strength in (
            (transforms.adjust_brightness, self.brightness),
            (transforms.adjust_contrast, self.contrast),
            (transforms.adjust_saturation, self.saturation),
        ):
            if strength:
                adjustments.append(_Adjustment(function, max(0, 1 - strength), 1 + strength))
        if self.hue:
            adjustments.append(_Adjustment(transforms.adjust_hue, -self.hue, self.hue))
        return adjustments
