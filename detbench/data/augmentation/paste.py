"""Copy-paste (Ghiasi et al., 2021): some of one image's objects are laid over another image."""

import numpy as np

from detbench.data.augmentation.masks import has_mask, image_mask, with_image_masks
from detbench.data.training_set import Example

_SHARE_PASTED = 0.5  # of the partner's objects
_MIN_SHARE_VISIBLE = 0.1  # An object with less left is dropped.


def paste(
    base: Example, partner: Example, offset: tuple[int, int], rng: np.random.Generator
) -> Example:
    """Paste at least one object, if any has a mask. `offset` is the partner's x and y in `base`."""
    candidates = np.flatnonzero(has_mask(partner))
    if not len(candidates):
        return base
    count = max(1, rng.binomial(len(candidates), _SHARE_PASTED))
    pasted = _moved(partner.objects(np.sort(rng.choice(candidates, count, replace=False))), offset)
    left, top = offset
    height, width = partner.pixels.shape[:2]
    pixels = base.pixels.copy()
    pixels[top : top + height, left : left + width] = partner.pixels
    pasted = pasted._replace(pixels=pixels)
    cover = np.logical_or.reduce([image_mask(pasted, slot) for slot in range(count)])

    changed = {}
    for slot in range(len(base.labels)):
        mask = image_mask(base, slot)
        if (mask & cover).any():
            visible = mask & ~cover
            changed[slot] = visible & (visible.sum() >= _MIN_SHARE_VISIBLE * mask.sum())
    base = with_image_masks(base, changed)
    targets = (np.concatenate(pair) for pair in zip(base.targets, pasted.targets, strict=True))
    return Example(np.where(cover[..., None], pixels, base.pixels), *targets)


def _moved(example: Example, offset: tuple[int, int]) -> Example:
    corners = np.array(offset * 2, np.float32)
    return example._replace(
        boxes=example.boxes + corners,
        mask_windows=example.mask_windows + corners,
        keypoints=example.keypoints + np.array([*offset, 0], np.float32),
    )
