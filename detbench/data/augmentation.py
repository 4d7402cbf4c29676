"""Augmentation: colour jitter, then resizing, then flips."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import functional as colour

from detbench.data.images.resize import Pixels, mirrored, resize
from detbench.data.sampler import Placement, SamplePlan
from detbench.data.training_set import Example, TrainingSet
from detbench.ops.geometry import Geometry


@dataclass(frozen=True)
class ColourJitter:
    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0

    def __call__(self, pixels: Pixels, seed: int) -> Pixels:
        """Apply torchvision's adjustments in a random order, drawn from the seed alone."""
        factors = [
            (colour.adjust_brightness, self.brightness),
            (colour.adjust_contrast, self.contrast),
            (colour.adjust_saturation, self.saturation),
        ]
        steps = [(adjust, max(0, 1 - x), 1 + x) for adjust, x in factors if x]
        steps += [(colour.adjust_hue, -self.hue, self.hue)] if self.hue else []
        if not steps:
            return pixels
        random, image = np.random.default_rng(seed), Image.fromarray(pixels)
        for adjust, low, high in (steps[i] for i in random.permutation(len(steps))):
            image = adjust(image, random.uniform(low, high))
        return np.asarray(image)


def render(plan: SamplePlan, dataset: TrainingSet, jitter: ColourJitter) -> Example:
    """Make the sample that a plan describes. The result depends on nothing but the arguments."""
    (source,) = plan.sources
    example = dataset[source.image]
    example = example._replace(pixels=jitter(example.pixels, plan.seed))
    return place(example, source, dataset.geometry, dataset.mirror)


def place(example: Example, view: Placement, geometry: Geometry, mirror: list[int]) -> Example:
    """`mirror` is each keypoint's counterpart in a flipped image."""
    old = example.pixels.shape[0], example.pixels.shape[1]
    pixels, masks = resize(example.pixels, view.size), example.masks
    boxes = geometry.rescale(*map(torch.tensor, (example.boxes, old, view.size))).numpy()
    zoom = np.divide(view.size, old)[::-1]
    windows = example.mask_windows * np.tile(zoom, 2)
    points = example.keypoints * np.append(zoom, 1).astype(np.float32)
    for axis, flip in enumerate((view.flip_y, view.flip_x)):
        if flip:
            pixels, masks = mirrored(pixels, axis), np.flip(masks, axis + 1)
            edges = [1 - axis, 3 - axis]
            for corners in (boxes, windows):
                corners[:, edges] = view.size[axis] - corners[:, edges[::-1]]
            points = points[:, mirror]
            points[..., 1 - axis] = view.size[axis] - geometry.inset - points[..., 1 - axis]
    return Example(pixels, boxes, example.labels, masks, windows, points, example.fields)
