"""Turns a sample's plan into its pixels and targets."""

from dataclasses import dataclass, field

import numpy as np

from detbench.data.augmentation.colour import ColourJitter
from detbench.data.augmentation.geometry import place
from detbench.data.augmentation.paste import paste
from detbench.data.augmentation.plugin import PluginTransform
from detbench.data.plans import Placement, SamplePlan
from detbench.data.training_set import Example, TrainingSet

_RENDER_STREAM = 1  # Colour jitter draws from the sample's seed alone.
_TRANSFORM_SEED_LIMIT = 2**32  # as `numpy.random.seed` has it


@dataclass(frozen=True)
class Renderer:
    """Cuts, colours, resizes, turns and flips each source, then pastes, then runs the plug-ins."""

    jitter: ColourJitter = field(default_factory=ColourJitter)
    transforms: tuple[PluginTransform, ...] = ()

    def __call__(self, plan: SamplePlan, dataset: TrainingSet) -> Example:
        """Make the sample. The result depends on nothing but the arguments."""
        base, *partners = plan.sources
        rng = np.random.default_rng([plan.seed, _RENDER_STREAM])
        example = self._placed(base, dataset, plan.seed)
        for source in partners:
            example = paste(example, self._placed(source, dataset, plan.seed), source.offset, rng)
        for transform in self.transforms:
            example = transform(example, int(rng.integers(_TRANSFORM_SEED_LIMIT)))
        return example

    def _placed(self, source: Placement, dataset: TrainingSet, seed: int) -> Example:
        example = dataset.cut(source.image, source.tile) if source.tile else dataset[source.image]
        example = example._replace(pixels=self.jitter(example.pixels, seed))
        return place(example, source, dataset.geometry, dataset.flip_order)
