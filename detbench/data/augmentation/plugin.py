"""Runs a plug-in's transform, which sees an image and one mask for each object."""

from collections.abc import Callable
from typing import Any

import numpy as np

from detbench.data.augmentation.masks import image_mask, with_image_masks
from detbench.data.training_set import Example
from detbench.errors import InputError

Transform = Callable[..., Any]  # (image, masks, seed) -> (image, masks)


class PluginTransform:
    """Holds a plug-in's function, which may be a closure that cannot be pickled."""

    def __init__(self, name: str, make: Callable[[], Transform]) -> None:
        self.name = name
        self.function = make()
        self._make = make

    def __reduce__(self) -> tuple[Any, ...]:
        """Make the function anew in a loader worker that is spawned, as on macOS."""
        return PluginTransform, (self.name, self._make)

    def __call__(self, example: Example, seed: int) -> Example:
        """Transform an example. An object whose mask has changed gets its box from that mask."""
        masks = np.zeros((len(example.labels), *example.pixels.shape[:2]), np.uint8)
        for slot in range(len(masks)):
            masks[slot] = image_mask(example, slot)
        result = self.function(example.pixels.copy(), masks.copy(), seed)
        pixels, new_masks = self._checked(result, example, masks)
        changed = {
            slot: new != 0
            for slot, (old, new) in enumerate(zip(masks, new_masks, strict=True))
            if not np.array_equal(old, new)
        }
        if changed and example.keypoints.size:
            raise InputError(
                f"The transform {self.name} moves objects, and their keypoints would stay behind. "
                "With MODEL.KEYPOINT_ON, let it change colours only."
            )
        return with_image_masks(example._replace(pixels=pixels), changed)

    def _checked(self, result: Any, example: Example, masks: np.ndarray) -> tuple[Any, Any]:
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError(f"The transform {self.name} must return the pair (image, masks).")
        pixels, new_masks = map(np.asarray, result)
        masks_fit = new_masks.shape == masks.shape or new_masks.size == masks.size == 0
        if pixels.shape != example.pixels.shape or pixels.dtype != np.uint8 or not masks_fit:
            raise InputError(
                f"The transform {self.name} was given a uint8 image of {example.pixels.shape} and "
                f"masks of {masks.shape}, but returned a {pixels.dtype} image of {pixels.shape} "
                f"and masks of {new_masks.shape}. Keep both as they were: detbench resizes and "
                "normalises, and drops each object whose mask is empty."
            )
        return pixels, new_masks
