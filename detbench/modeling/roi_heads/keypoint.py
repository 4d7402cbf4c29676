"""The keypoint head: a heat map for each of K keypoints in each of R RoIs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detbench.modeling.layers import MSRA, Tower, initialise
from detbench.modeling.losses import masked_sum
from detbench.modeling.pooler import Pooler, SelectedRoIs
from detbench.ops.boxes import sides
from detbench.ops.modes import ExecutionMode
from detbench.structures import Batch, Detections, Pyramid, SampledRoIs, SumAndCount


class KeypointPredictor(nn.Module):
    def __init__(self, channels: int, keypoints: int) -> None:
        super().__init__()
        self.kps_score_lowres = nn.ConvTranspose2d(channels, keypoints, 4, 2, 1)
        initialise(self.kps_score_lowres, MSRA)

    def forward(self, x: Tensor) -> Tensor:
        """Return [R, K, M, M] fp32 logits, at four times the input's resolution."""
        return F.interpolate(self.kps_score_lowres(x).float(), scale_factor=2.0, mode="bilinear")


class KeypointHead(nn.Module):
    def __init__(
        self, pooler: Pooler, feature_extractor: Tower, predictor: KeypointPredictor
    ) -> None:
        super().__init__()
        self.pooler, self.feature_extractor, self.predictor = pooler, feature_extractor, predictor

    def wanted(self, samples: SampledRoIs, batch: Batch) -> Tensor:
        """Train on the positive samples whose object has a labelled point inside its own box."""
        marked = _within(batch.keypoints, self.pooler.geometry.corners(batch.boxes)).any(-1)
        return (samples.labels > 0) & marked.gather(1, samples.objects)

    def forward(
        self, features: Tensor, chosen: SelectedRoIs, samples: SampledRoIs, batch: Batch
    ) -> dict[str, SumAndCount]:
        logits = self.predictor(features)
        points = batch.keypoints[chosen.images, samples.objects.flatten()[chosen.rows]]
        boxes, side = self.pooler.geometry.corners(chosen.boxes), logits.shape[-1]
        counted = _within(points, boxes) & chosen.counted[:, None]
        at = (points[..., :2] - boxes[:, None, :2]) * (side / sides(boxes).clamp(min=1e-3))[:, None]
        column, row = at.floor().clamp(0, side - 1).long().unbind(-1)
        cross_entropy = (
            -logits.flatten(2).log_softmax(2).gather(2, (row * side + column)[..., None])
        )
        return {"loss_kp": SumAndCount(masked_sum(cross_entropy[..., 0], counted), counted.sum())}

    def detect(self, pyramid: Pyramid, found: Detections, mode: ExecutionMode) -> dict[str, Tensor]:
        """Return [D, K, 3] x, y and 1: the peak of each heat map, enlarged to its box's pixels."""
        pooled = self.pooler(pyramid, found.boxes, found.images, mode)
        logits = self.predictor(self.feature_extractor(pooled, None))
        boxes = self.pooler.geometry.corners(found.boxes)
        extent, peaks = sides(boxes).clamp(min=1), logits.new_zeros(*logits.shape[:2], 2)
        for i, (width, height) in enumerate(extent.ceil().long().tolist()):
            enlarged = F.interpolate(logits[i, None].contiguous(), (height, width), mode="bicubic")
            peak = enlarged[0].flatten(1).argmax(1)
            peaks[i] = torch.stack([peak % width, peak // width], 1)
        points = boxes[:, None, :2] + (peaks + 0.5) * (extent / extent.ceil())[:, None]
        return {"keypoints": F.pad(points, (0, 1), value=1)}


def _within(points: Tensor, corners: Tensor) -> Tensor:
    """Tell which of [..., K, 3] keypoints are labelled, and in or on their [..., 4] box."""
    xy, corners = points[..., :2], corners[..., None, :]
    return ((xy >= corners[..., :2]) & (xy <= corners[..., 2:])).all(-1) & (points[..., 2] > 0)
