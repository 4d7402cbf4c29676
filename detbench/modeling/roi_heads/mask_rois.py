"""What a mask head from `MASK_HEADS` works on. R: RoIs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from detbench.modeling.pooler import Pooler, SelectedRoIs, pool_map
from detbench.ops.boxes import area
from detbench.ops.masks import crop_masks
from detbench.ops.modes import ExecutionMode
from detbench.structures import Batch, FeatureMap, Pyramid, SampledRoIs

_TARGET_SAMPLES = 2  # along each side of a target's cell


@dataclass(frozen=True)
class MaskRoIs:
    """Detections, with the means to pool features for them."""

    boxes: Tensor  # [R, 4]
    labels: Tensor  # [R] from 1; 0 for padding
    valid: Tensor | None  # [R] bool, false for padding; None where there is none
    images: Tensor  # [R] index of the image in the batch
    sizes: Tensor  # [B, 2] height and width of the batch's images
    pyramid: Pyramid
    pooler: Pooler  # as MODEL.ROI_MASK_HEAD describes it
    mode: ExecutionMode

    @property
    def valid_mask(self) -> Tensor:
        """`valid` as a tensor, even where there is no padding."""
        return torch.ones_like(self.labels, dtype=torch.bool) if self.valid is None else self.valid

    def clip(self, boxes: Tensor) -> Tensor:
        """Keep an [R, 4] box for each RoI within its image."""
        return self.pooler.geometry.clip(boxes, self.sizes[self.images])

    def pool(self, boxes: Tensor) -> Tensor:
        """Pool the pyramid within an [R, 4] box for each RoI, to [R, C, size, size]."""
        return self.pooler(self.pyramid, boxes, self.images, self.mode)

    def pool_map(self, features: FeatureMap, boxes: Tensor, *, size: int, ratio: int) -> Tensor:
        """Pool one map likewise, with `ratio` samples along each side of a bin."""
        return pool_map(features, boxes, self.images, self.mode, size=size, ratio=ratio)


@dataclass(frozen=True)
class LabelledMaskRoIs(MaskRoIs):
    """Positive RoIs in training, which also know their object's mask."""

    batch: Batch
    objects: Tensor  # [R] into the batch's flattened ground-truth slots

    @staticmethod
    def of(
        rois: SelectedRoIs,
        samples: SampledRoIs,
        batch: Batch,
        pyramid: Pyramid,
        pooler: Pooler,
        mode: ExecutionMode,
    ) -> "LabelledMaskRoIs":
        labels = rois.pick(samples.labels)
        objects = rois.images * batch.valid.shape[1] + rois.pick(samples.objects)
        return LabelledMaskRoIs(
            rois.boxes,
            labels,
            rois.valid,
            rois.images,
            batch.sizes,
            pyramid,
            pooler,
            mode,
            batch,
            objects,
        )

    def targets(self, boxes: Tensor, size: int) -> Tensor:
        """Return [R, size, size]: the share of each cell of [R, 4] boxes that the mask covers."""
        samples = crop_masks(
            bitmaps=self.batch.masks.flatten(0, 1),
            windows=self.batch.mask_windows.flatten(0, 1),
            index=self.objects,
            crops=self.pooler.geometry.corners(boxes),
            size=size * _TARGET_SAMPLES,
        )
        return F.avg_pool2d(samples[:, None].float(), _TARGET_SAMPLES)[:, 0]

    def mask_areas(self) -> Tensor:
        """Return the [R] areas of the whole masks, in pixels."""
        covered = self.batch.masks.flatten(0, 1)[self.objects].float().mean((1, 2))
        return covered * area(self.batch.mask_windows.flatten(0, 1)[self.objects])
