"""The records that pass between the loader, the model and the engine.

B: images. G: ground-truth slots. P: proposal slots. S: sampled RoI slots. D: detections.
Boxes are continuous xyxy, in pixels of the resized image. Padded slots hold finite values.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    """One process's share of a training batch."""

    images: Tensor  # [B, H, W, 3] uint8 RGB, padded right and below
    sizes: Tensor  # [B, 2] height and width before padding
    seeds: Tensor  # [B] from the run's seed, the iteration and the place in the global batch
    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # [B, G] from 1; 0 in padded slots
    valid: Tensor  # [B, G] bool
    masks: Tensor  # [B, G, M, M] bool, each stretched over its window; M is 0 without masks
    mask_windows: Tensor  # [B, G, 4]; empty for an object that has no mask
    keypoints: Tensor  # [B, G, K, 3] x, y, and above 0 if labelled; K is 0 without keypoints
    fields: Tensor  # [B, G, F] the annotations' values for `DATASETS.OBJECT_FIELDS`

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))


class Pyramid(NamedTuple):
    """Feature maps from fine to coarse, and the same values as one table of pixels."""

    levels: list[Tensor]  # each [B, C, H, W]
    pixels: Tensor  # [B, sum of H * W, C]: level by level, row by row

    @staticmethod
    def of(levels: list[Tensor]) -> "Pyramid":
        return Pyramid(levels, torch.cat([x.permute(0, 2, 3, 1).flatten(1, 2) for x in levels], 1))


class Proposals(NamedTuple):
    boxes: Tensor  # [B, P, 4], best first
    logits: Tensor  # [B, P]
    ids: Tensor  # [B, P] identity of the anchor that each came from
    valid: Tensor  # [B, P] bool


class SampledRoIs(NamedTuple):
    """The RoIs that the heads train on, positives first."""

    boxes: Tensor  # [B, S, 4]
    labels: Tensor  # [B, S]; 0 for background and padding
    objects: Tensor  # [B, S] ground-truth slot that each overlaps most
    valid: Tensor  # [B, S] bool


class PooledRoIs(NamedTuple):
    """What a plug-in's head gets: R sampled RoIs in training, and else the detections."""

    features: Tensor  # [R, C, size, size], pooled as for the box head
    boxes: Tensor  # [R, 4]
    labels: Tensor  # [R] from 1; 0 for background and padding
    valid: Tensor | None  # [R] bool, false for padding; None where there is none
    fields: dict[str, Tensor]  # each [R]: the object's annotated value, or -1; empty at detection


class SumAndCount(NamedTuple):
    """A mean before its division, so that the engine can divide by the count of all ranks."""

    total: Tensor
    count: Tensor  # type: ignore[assignment]  # It hides `tuple.count`.


class Detections(NamedTuple):
    """What the model finds in a batch: image by image, and in each the best first."""

    images: Tensor  # [D] place in the batch
    boxes: Tensor  # [D, 4]
    scores: Tensor  # [D]
    labels: Tensor  # [D] from 1
    # What further heads add, each [D, ...]. `masks` are probabilities, stretched over their box.
    extras: dict[str, Tensor]

    def rows(self, index: Tensor | slice) -> "Detections":
        extras = {name: x[index] for name, x in self.extras.items()}
        images, boxes, scores, labels = (x[index] for x in self[:4])
        return Detections(images, boxes, scores, labels, extras)

    @staticmethod
    def joined(parts: "Sequence[Detections]") -> "Detections":
        images, boxes, scores, labels = map(torch.cat, zip(*(x[:4] for x in parts), strict=True))
        extras = {name: torch.cat([x.extras[name] for x in parts]) for name in parts[0].extras}
        return Detections(images, boxes, scores, labels, extras)
