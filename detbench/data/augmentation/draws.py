"""Draws scale jitter, quarter turns and copy-paste into a batch's plans."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from detbench.data.images.resize import Size
from detbench.data.plans import SamplePlan
from detbench.data.tiles.grid import Tile


@dataclass(frozen=True)
class Variation:
    """The augmentations that change a sample's geometry, beyond its short side and its flips."""

    scale_range: tuple[float, float] = (1.0, 1.0)
    turn_probability: float = 0.0
    paste_probability: float = 0.0

    def jitter_scale(
        self, sample: SamplePlan, original: Size, rng: np.random.Generator
    ) -> SamplePlan:
        """Shrink a sample, or enlarge it and crop it to its size. So it never outgrows a canvas.

        Args:
            original: the size of its image in that image's own pixels.
        """
        if self.scale_range == (1, 1):
            return sample
        (source,) = sample.sources
        low, high = self.scale_range
        scale = math.exp(rng.uniform(math.log(low), math.log(high)))
        if scale <= 1:
            source = source._replace(size=_scaled(source.size, scale))
        else:
            whole = source.tile or Tile(0, 0, original[1], original[0])
            source = source._replace(tile=_crop(whole, _scaled(whole.size, 1 / scale), rng))
        return SamplePlan.of(source, sample.max_objects, sample.seed)

    def turn(self, samples: list[SamplePlan], rng: np.random.Generator) -> list[SamplePlan]:
        """Turn all samples of a batch or none, since a wide and a tall one would pad each other."""
        if rng.random() >= self.turn_probability:
            return samples
        turned = []
        for sample in samples:
            (source,) = sample.sources
            source = source._replace(size=source.size[::-1], turn=int(rng.choice([-1, 1])))
            turned.append(SamplePlan.of(source, sample.max_objects, sample.seed))
        return turned

    def paste(
        self, sample: SamplePlan, draw_partner: Callable[[], SamplePlan], rng: np.random.Generator
    ) -> SamplePlan:
        """Add a second source, shrunk if it is larger, whose objects are pasted into the first."""
        if rng.random() >= self.paste_probability:
            return sample
        partner = draw_partner()
        (source,) = partner.sources
        scale = min(1, *np.divide(sample.size, source.size))
        size = _scaled(source.size, scale)
        window = _crop(Tile(0, 0, sample.size[1], sample.size[0]), size, rng)
        source = source._replace(size=size, offset=(window.left, window.top))
        return sample._replace(
            sources=(*sample.sources, source), max_objects=sample.max_objects + partner.max_objects
        )


def _scaled(size: Size, factor: float) -> Size:
    height, width = size
    return max(1, round(height * factor)), max(1, round(width * factor))


def _crop(whole: Tile, size: Size, rng: np.random.Generator) -> Tile:
    """Place a window of this size anywhere within another."""
    height, width = size
    left = int(rng.integers(whole.left, whole.right - width + 1))
    top = int(rng.integers(whole.top, whole.bottom - height + 1))
    return Tile(left, top, left + width, top + height)
