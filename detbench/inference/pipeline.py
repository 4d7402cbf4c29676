"""Runs a model on images, for evaluation and prediction alike."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from detbench.data.images.resize import Pixels, Size, padded_size, resize, resized_size, stack
from detbench.inference.masks import encode_masks
from detbench.modeling.detector import GeneralizedRCNN
from detbench.norms.state import in_mode
from detbench.ops.boxes import sides
from detbench.ops.modes import PLAIN, ExecutionMode
from detbench.report.drawing import Mark
from detbench.structures import Detections


class Instance(NamedTuple):
    """One object, in the pixels of the original image."""

    label: int  # from 1
    score: float
    bbox: list[float]  # xywh
    segmentation: dict[str, Any] | None  # compressed RLE
    extras: dict[str, Any]  # `keypoints`, as x, y, 1, x, y, 1, ...; and what plug-ins' heads say

    def mark(self, name: str) -> Mark:
        points = self.extras.get("keypoints", ())
        return Mark(self.label, name, self.score, self.bbox, self.segmentation, points)


class ImageBatch(NamedTuple):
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

    def __call__(self, images: list[Pixels]) -> ImageBatch:
        """Batch images that have one canvas. More padding would change their detections."""
        originals = [(image.shape[0], image.shape[1]) for image in images]
        (canvas,) = {self.canvas(size) for size in originals}
        sizes = [self.size(size) for size in originals]
        pixels = stack([resize(*pair) for pair in zip(images, sizes, strict=True)], canvas)
        return ImageBatch(torch.from_numpy(pixels), torch.tensor(sizes), torch.tensor(originals))


@dataclass(frozen=True)
class InferencePipeline:
    model: GeneralizedRCNN
    resizer: Resizer
    dtype: torch.dtype
    mask_threshold: float
    mode: ExecutionMode

    def __call__(self, batch: ImageBatch) -> list[list[Instance]]:
        """Return each image's objects, best first."""
        device, geometry = self.model.device, self.model.geometry
        autocast = torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32)
        with in_mode(self.model, training=False), autocast, torch.no_grad():
            found, sizes = self._find(batch)
        extras = dict(found.extras)
        small_masks = extras.pop("masks", None)
        found = _on_host(found._replace(extras=extras))
        extras = found.extras
        sizes, originals = sizes[found.images], batch.original_sizes[found.images]
        boxes = geometry.rescale(found.boxes, sizes, originals)
        masks: Any = [None] * len(boxes)
        if small_masks is not None:
            if self.mode is PLAIN:  # Pasting on a GPU belongs to the fast way and its self-check.
                small_masks = small_masks.cpu()
            masks = encode_masks(
                small_masks.float(), boxes, originals, geometry, self.mask_threshold
            )
        if "keypoints" in extras:
            zoom = F.pad((originals / sizes).flip(1), (0, 1), value=1)
            extras["keypoints"] = (extras["keypoints"] * zoom[:, None]).flatten(1)
        lists = {name: x.tolist() for name, x in extras.items()}
        xywh = torch.cat([boxes[:, :2], sides(boxes)], 1)
        columns = (x.tolist() for x in (found.images, found.labels, found.scores, xywh))
        instances: list[list[Instance]] = [[] for _ in batch.images]
        for i, (image, label, score, bbox) in enumerate(zip(*columns, strict=True)):
            own = {name: values[i] for name, values in lists.items()}
            instances[image].append(Instance(label, score, bbox, masks[i], own))
        return instances

    def _find(self, batch: ImageBatch) -> tuple[Detections, Tensor]:
        """Return the detections, and on the host the [B, 2] sizes of the images they refer to."""
        images, sizes = (x.to(self.model.device, non_blocking=True) for x in batch[:2])
        return self.model.detect(images, sizes, self.mode), batch.sizes


def _on_host(found: Detections) -> Detections:
    """Bring the four standard fields over in one copy. fp32 holds their integers exactly."""
    columns = [found.images[:, None], found.scores[:, None], found.labels[:, None], found.boxes]
    table = torch.cat([column.float() for column in columns], 1).cpu()
    extras = {name: x.cpu() for name, x in found.extras.items()}
    return Detections(table[:, 0].long(), table[:, 3:], table[:, 1], table[:, 2].long(), extras)
