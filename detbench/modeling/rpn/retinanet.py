"""RetinaNet (Lin et al., 2017), which sits where the RPN does. A: anchors. K: classes."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import sigmoid_focal_loss

from detbench.modeling.layers import conv, gaussian
from detbench.modeling.losses import masked_sum
from detbench.modeling.matcher import Matcher
from detbench.modeling.rpn.anchors import AnchorGenerator
from detbench.ops.boxes import BoxCoder, take
from detbench.ops.modes import ExecutionMode
from detbench.structures import Batch, Detections, Pyramid, SumAndCount

_CODER = BoxCoder((10.0, 10.0, 5.0, 5.0))


class RetinaHead(nn.Module):
    def __init__(
        self, channels: int, per_cell: int, classes: int, *, convs: int, prior: float
    ) -> None:
        super().__init__()
        layer = partial(conv, channels, kernel=3, init=gaussian(0.01))
        self.cls_tower, self.bbox_tower = (
            nn.Sequential(*(x for _ in range(convs) for x in (layer(channels), nn.ReLU())))
            for _ in range(2)
        )
        self.cls_logits, self.bbox_pred = layer(per_cell * classes), layer(per_cell * 4)
        self.classes = classes
        nn.init.constant_(self.cls_logits.get_parameter("bias"), -math.log((1 - prior) / prior))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return one level's [B, A, K] logits and [B, A, 4] deltas, in fp32."""
        logits = self.cls_logits(self.cls_tower(x)).permute(0, 2, 3, 1).float()
        deltas = self.bbox_pred(self.bbox_tower(x)).permute(0, 2, 3, 1).float()
        return logits.reshape(len(x), -1, self.classes), deltas.reshape(len(x), -1, 4)


class RetinaNet(nn.Module):
    def __init__(
        self,
        anchor_generator: AnchorGenerator,
        head: RetinaHead,
        *,
        matcher: Matcher,
        focus: tuple[float, float],
        beta: float,
        box_divisor: float,
        per_level: int,
    ) -> None:
        """`focus` is the focal loss's alpha and gamma."""
        super().__init__()
        self.anchor_generator, self.head, self.matcher = anchor_generator, head, matcher
        self.focus, self.beta, self.box_divisor = focus, beta, box_divisor
        self.per_level = per_level

    def forward(
        self, pyramid: Pyramid, batch: Batch, mode: ExecutionMode
    ) -> tuple[None, dict[str, SumAndCount]]:
        outputs = [self.head(level) for level in pyramid.levels]
        logits, deltas = (torch.cat([x[i] for x in outputs], 1) for i in (0, 1))
        anchors = self.anchor_generator(pyramid.levels).boxes[None]
        slot, positive, negative = self.matcher(batch.boxes, batch.valid, anchors, mode)
        labels = batch.labels.gather(1, slot) * positive
        wanted = labels[..., None] == torch.arange(1, logits.shape[2] + 1, device=labels.device)
        focal = sigmoid_focal_loss(logits, wanted.float(), *self.focus).sum(-1)
        target = _CODER.encode(take(batch.boxes, slot), anchors)
        offsets = F.smooth_l1_loss(deltas, target, beta=self.beta, reduction="none").sum(-1)
        return None, {
            "loss_retina_cls": SumAndCount(
                masked_sum(focal, positive | negative), positive.sum() + len(slot)
            ),
            "loss_retina_reg": SumAndCount(
                masked_sum(offsets, positive), positive.sum() * self.box_divisor
            ),
        }

    def candidates(
        self, pyramid: Pyramid, sizes: Tensor, min_score: Tensor | float, mode: ExecutionMode
    ) -> Detections:
        """Return each level's best pairs of anchor and class, if they score above `min_score`."""
        anchors, first, parts = self.anchor_generator(pyramid.levels).boxes, 0, []
        for logits, deltas in map(self.head, pyramid.levels):
            pairs = logits.flatten(1)
            best, index = pairs.topk(min(self.per_level, pairs.shape[1]))
            anchor = index // self.head.classes
            boxes = _CODER.decode(take(deltas, anchor), anchors[first + anchor])
            parts.append((boxes, best.sigmoid(), index % self.head.classes + 1))
            first += logits.shape[1]
        boxes, scores, labels = (torch.cat(x, 1) for x in zip(*parts, strict=True))
        boxes = self.anchor_generator.geometry.clip(boxes, sizes[:, None])
        image, slot, scores = mode.candidates(scores, scores > min_score)
        return Detections(image, boxes[image, slot], scores, labels[image, slot], {})
