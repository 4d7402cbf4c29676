"""Runs a model on images, for evaluation and prediction alike."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detbench.data.images import Pixels, Size, padded_size, resize, resized_size, stack
from detbench.inference.masks import encode_masks
from detbench.modeling.detector import GeneralizedRCNN
from detbench.norms.calibration import in_mode
from detbench.ops.boxes import sides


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
        device, geometry = self.model.device, self.model.geometry
        images, sizes, originals = (x.to(device, non_blocking=True) for x in batch)
        autocast = torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32)
        with in_mode(self.model, training=False), autocast:
            found = self.model.detect(images, sizes)
        sizes, originals = sizes[found.images], originals[found.images]
        boxes, masks = geometry.rescale(found.boxes, sizes, originals), found.extras.get("masks")
        columns = [
            found.labels.tolist(),
            found.scores.tolist(),
            torch.cat([boxes[:, :2], sides(boxes)], 1).tolist(),
            [None] * len(boxes)
            if masks is None
            else encode_masks(masks.float(), boxes, originals, geometry, self.mask_threshold),
        ]
        instances: list[list[Instance]] = [[] for _ in images]
        for image, *fields in zip(found.images.tolist(), *columns, strict=True):
            instances[image].append(Instance(*fields))
        return instances
