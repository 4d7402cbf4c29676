"""The box head: a class and a refined box for each RoI. R: RoIs. K: classes, background first."""

import torch.nn.functional as F
from torch import Tensor, nn

from detbench.modeling.layers import conv, gaussian, layer_then_norm, linear, run, with_norm
from detbench.modeling.losses import masked_sum
from detbench.modeling.pooler import Pooler, SelectedRoIs
from detbench.norms.registry import NormFactory
from detbench.ops.boxes import BoxCoder, take
from detbench.ops.modes import ExecutionMode
from detbench.structures import Batch, Detections, Proposals, Pyramid, SampledRoIs, SumAndCount


class TwoLinear(nn.Module):
    def __init__(self, c_in: int, size: int, *, width: int, norm: NormFactory | None) -> None:
        super().__init__()
        self.fc6 = with_norm(linear(c_in * size**2, width), norm)
        self.fc7 = with_norm(linear(width, width), norm)

    def forward(self, x: Tensor, valid: Tensor | None) -> Tensor:
        return run(self.fc7, run(self.fc6, x.flatten(1), valid).relu(), valid).relu()


class ConvsThenLinear(nn.Module):
    def __init__(
        self,
        c_in: int,
        size: int,
        *,
        convs: int,
        channels: int,
        dilation: int,
        width: int,
        norm: NormFactory | None,
    ) -> None:
        super().__init__()
        self.normed = norm is not None
        self.xconvs = nn.ModuleList()  # Legacy checkpoints count the ReLUs in their numbering.
        for _ in range(convs):
            layer = conv(c_in, channels, 3, dilation=dilation, bias=not norm, init=gaussian(0.01))
            self.xconvs.extend([layer, norm(channels), nn.ReLU()] if norm else [layer, nn.ReLU()])
            c_in = channels
        self.fc6 = linear(c_in * size**2, width)

    def forward(self, x: Tensor, valid: Tensor | None) -> Tensor:
        layers = list(self.xconvs)
        for i in range(0, len(layers), 3 if self.normed else 2):
            x = layer_then_norm(layers[i], layers[i + 1], x, valid) if self.normed else layers[i](x)
            x = x.relu()
        return self.fc6(x.flatten(1)).relu()


class BoxPredictor(nn.Module):
    def __init__(self, width: int, classes: int, *, class_agnostic: bool) -> None:
        super().__init__()
        self.class_agnostic = class_agnostic
        self.cls_score = linear(width, classes, init=gaussian(0.01))
        self.bbox_pred = linear(width, 4 * (2 if class_agnostic else classes), init=gaussian(0.001))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return [R, K] logits and [R, K, 4] deltas, in fp32."""
        x = x.mean((2, 3)) if x.dim() == 4 else x
        logits, deltas = self.cls_score(x).float(), self.bbox_pred(x).float().unflatten(1, (-1, 4))
        return logits, deltas[:, 1:].expand(*logits.shape, 4) if self.class_agnostic else deltas


class BoxHead(nn.Module):
    def __init__(
        self,
        pooler: Pooler,
        feature_extractor: nn.Module,
        predictor: BoxPredictor,
        *,
        coder: BoxCoder,
        beta: float,
    ) -> None:
        super().__init__()
        self.pooler, self.feature_extractor, self.predictor = pooler, feature_extractor, predictor
        self.coder, self.beta = coder, beta

    def forward(
        self, features: Tensor, chosen: SelectedRoIs, samples: SampledRoIs, batch: Batch
    ) -> dict[str, SumAndCount]:
        rows, (logits, deltas) = chosen.rows, self.predictor(features)
        labels, valid = samples.labels.flatten()[rows], chosen.counted
        target = self.coder.encode(take(batch.boxes, samples.objects), samples.boxes)
        own_deltas, target = take(deltas, labels[:, None])[:, 0], target.flatten(0, 1)[rows]
        offsets = F.smooth_l1_loss(own_deltas, target, beta=self.beta, reduction="none").sum(-1)
        cross_entropy = F.cross_entropy(logits, labels, reduction="none")
        return {
            "loss_classifier": SumAndCount(masked_sum(cross_entropy, valid), valid.sum()),
            "loss_box_reg": SumAndCount(masked_sum(offsets, labels > 0), valid.sum()),
        }

    def candidates(
        self,
        pyramid: Pyramid,
        proposals: Proposals,
        sizes: Tensor,
        min_score: Tensor | float,
        mode: ExecutionMode,
    ) -> Detections:
        """Return each class's box for each proposal, where it scores above `min_score`."""
        chosen = SelectedRoIs.of(proposals.boxes, proposals.valid, mode)
        pooled = self.pooler(pyramid, chosen.boxes, chosen.images, mode)
        logits, deltas = self.predictor(self.feature_extractor(pooled, chosen.valid))
        scores = logits.softmax(1)[:, 1:] * chosen.counted[:, None]
        roi, label, scores = mode.candidates(scores, scores > min_score)
        images = chosen.images[roi]
        boxes = self.coder.decode(deltas[roi, label + 1], chosen.boxes[roi])
        boxes = self.pooler.geometry.clip(boxes, sizes[images])
        return Detections(images, boxes, scores, label + 1, {})
