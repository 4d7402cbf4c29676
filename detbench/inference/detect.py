"""Runs a model on images, for evaluation and prediction alike."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detbench.data import rle
from detbench.data.images import Pixels, Size, padded_size, resize, resized_size, stack
from detbench.modeling.detector import GeneralizedRCNN
from detbench.ops.masks import paste_mask
from detbench.structures import Detections


class Instance(NamedTuple):
    """One object, in the pixels of the original image."""

    label: int  # from 1
    score: float
    bbox: list[float]  # xywh
    segmentation: dict[str, Any] | None  # compressed RLE


class Prepared(NamedTuple):
    images: Tensor  # [B, H, W, 3] uint8
    sizes: Tensor  # [B, 2] after resizing
    original_sizes: Tensor  # [B, 2]


@dataclass(frozen=True)
class Resizer:
    short_side: int
    longest_side: int
    multiple: int

    def size(self, original: Size) -> Size:
        return resized_size(original, self.short_side, self.longest_side)

    def canvas(self, original: Size) -> Size:
        return padded_size(self.size(original), self.multiple)

    def __call__(self, images: list[Pixels]) -> Prepared:
        """Batch images that have one canvas. More padding would change their detections."""
        originals = [(image.shape[0], image.shape[1]) for image in images]
        (canvas,) = {self.canvas(size) for size in originals}
        sizes = [self.size(size) for size in originals]
        pixels = stack([resize(*pair) for pair in zip(images, sizes, strict=True)], canvas)
        return Prepared(torch.from_numpy(pixels), torch.tensor(sizes), torch.tensor(originals))


@dataclass(frozen=True)
class Detector:
    model: GeneralizedRCNN
    resizer: Resizer
    dtype: torch.dtype
    mask_threshold: float

    def __call__(self, batch: Prepared) -> list[list[Instance]]:
        """Return each image's objects, best first."""
        device, was_training = self.model.device, self.model.training
        self.model.eval()
        try:
            with torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32):
                found = self.model.detect(batch.images.to(device), batch.sizes.to(device))
        finally:
            self.model.train(was_training)
        sizes = zip(found, batch.sizes.tolist(), batch.original_sizes.tolist(), strict=True)
        return [self._restore(own, tuple(size), tuple(original)) for own, size, original in sizes]

    def _restore(self, found: Detections, size: Size, original: Size) -> list[Instance]:
        geometry = self.model.geometry
        boxes = geometry.rescale(found.boxes.cpu(), size, original)
        masks: list[dict[str, Any] | None] = [None] * len(boxes)
        for i, mask in enumerate(() if found.masks is None else found.masks.cpu()):
            patch, top, left = paste_mask(mask, boxes[i], original, geometry)
            runs = rle.runs_of_patch((patch > self.mask_threshold).numpy(), top, left, original)
            masks[i] = rle.compress(runs, original)
        xywh = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1).tolist()
        return list(map(Instance, found.labels.tolist(), found.scores.tolist(), xywh, masks))
