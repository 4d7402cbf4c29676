"""Renders a planned sample: its tile if it has one, then colour jitter, then resizing, then flips.

All that changes a sample's shape is decided beforehand, in `sampler`, so that every rank knows it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision.transforms import functional as transforms

from detbench.data.images.resize import Pixels, Size, mirrored, resize
from detbench.data.sampler import Placement, SamplePlan
from detbench.data.training_set import Example, TrainingSet
from detbench.ops.geometry import Geometry

# An image's axes.
_VERTICAL = 0
_HORIZONTAL = 1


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


def render(plan: SamplePlan, dataset: TrainingSet, jitter: ColourJitter) -> Example:
    """Make the sample that a plan describes. The result depends on nothing but the arguments."""
    (source,) = plan.sources  # A mosaic or copy-paste would place each source, and combine them.
    example = dataset.cut(source.image, source.tile) if source.tile else dataset[source.image]
    example = example._replace(pixels=jitter(example.pixels, plan.seed))
    return place(example, source, dataset.geometry, dataset.flip_order)


def place(
    example: Example, placement: Placement, geometry: Geometry, flip_order: list[int]
) -> Example:
    """Resize and flip an image together with its objects.

    Args:
        flip_order: the index of each keypoint's counterpart in a flipped image.
    """
    example = _resize_example(example, placement.size, geometry)
    if placement.flip_y:
        example = _flip_example(example, _VERTICAL, geometry, flip_order)
    if placement.flip_x:
        example = _flip_example(example, _HORIZONTAL, geometry, flip_order)
    return example


def _resize_example(example: Example, size: Size, geometry: Geometry) -> Example:
    """Resize an example. Its mask bitmaps stay, since they are relative to their windows."""
    old_size = example.pixels.shape[:2]
    scale_y, scale_x = np.divide(size, old_size)
    boxes = geometry.rescale(
        torch.tensor(example.boxes), torch.tensor(old_size), torch.tensor(size)
    )
    return example._replace(
        pixels=resize(example.pixels, size),
        boxes=boxes.numpy(),
        mask_windows=example.mask_windows * np.array([scale_x, scale_y, scale_x, scale_y]),
        keypoints=example.keypoints * np.array([scale_x, scale_y, 1], np.float32),
    )


def _flip_example(
    example: Example, axis: int, geometry: Geometry, flip_order: list[int]
) -> Example:
    length = example.pixels.shape[axis]
    coordinate = 0 if axis == _HORIZONTAL else 1  # Points are x, y, while images are rows, columns.
    keypoints = example.keypoints[:, flip_order]  # a copy
    keypoints[..., coordinate] = length - geometry.inset - keypoints[..., coordinate]
    return example._replace(
        pixels=mirrored(example.pixels, axis),
        boxes=_flip_boxes(example.boxes, coordinate, length),
        masks=np.flip(example.masks, axis + 1),  # Their first axis counts the objects.
        mask_windows=_flip_boxes(example.mask_windows, coordinate, length),
        keypoints=keypoints,
    )


def _flip_boxes(boxes: NDArray[Any], coordinate: int, length: int) -> NDArray[Any]:
    """Flip xyxy boxes in x (coordinate 0) or y (1), within an image that is `length` across."""
    flipped = boxes.copy()
    flipped[:, coordinate] = length - boxes[:, coordinate + 2]
    flipped[:, coordinate + 2] = length - boxes[:, coordinate]
    return flipped
