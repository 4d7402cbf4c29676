"""Proposals and their losses. B: images. A: anchors."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detbench.modeling.losses import masked_sum
from detbench.modeling.matcher import Matcher
from detbench.modeling.rpn.anchors import AnchorGenerator, Anchors
from detbench.modeling.rpn.head import RPNHead
from detbench.modeling.rpn.selector import ProposalSelector
from detbench.modeling.sampler import Sampler, random_keys
from detbench.ops.boxes import BoxCoder, take
from detbench.ops.modes import ExecutionMode
from detbench.structures import Batch, Detections, Proposals, Pyramid, SumAndCount


class RPN(nn.Module):
    def __init__(
        self,
        anchor_generator: AnchorGenerator,
        head: RPNHead,
        *,
        matcher: Matcher,
        sampler: Sampler,
        straddle: float,
        select_train: ProposalSelector,
        select_test: ProposalSelector,
    ) -> None:
        """The loss ignores anchors over `straddle` px outside the image, unless that is < 0."""
        super().__init__()
        self.anchor_generator, self.head = anchor_generator, head
        self.matcher, self.sampler, self.straddle = matcher, sampler, straddle
        self.select_train, self.select_test = select_train, select_test

    def forward(
        self, pyramid: Pyramid, batch: Batch, mode: ExecutionMode
    ) -> tuple[Proposals, dict[str, SumAndCount]]:
        anchors = self.anchor_generator(pyramid.levels)
        with torch.no_grad():
            outputs = [self.head(level) for level in pyramid.levels]
            proposals = self.select_train(outputs, anchors, batch.sizes, mode)
        losses = self._losses(pyramid, anchors, batch, mode)
        return proposals, {**losses, **_recalls(proposals, batch, mode)}

    def propose(self, pyramid: Pyramid, sizes: Tensor, mode: ExecutionMode) -> Proposals:
        outputs = [self.head(level) for level in pyramid.levels]
        return self.select_test(outputs, self.anchor_generator(pyramid.levels), sizes, mode)

    def candidates(
        self, pyramid: Pyramid, sizes: Tensor, min_score: Tensor | float, mode: ExecutionMode
    ) -> Detections:
        """Return the proposals as detections of one class."""
        boxes, logits, _, valid = self.propose(pyramid, sizes, mode)
        scores = logits.sigmoid()
        image, slot, scores = mode.candidates(scores, valid & (scores >= min_score))
        return Detections(image, boxes[image, slot], scores, torch.ones_like(image), {})

    def _losses(
        self, pyramid: Pyramid, anchors: Anchors, batch: Batch, mode: ExecutionMode
    ) -> dict[str, SumAndCount]:
        slot, positive, negative = self.matcher(batch.boxes, batch.valid, anchors.boxes[None], mode)
        if self.straddle >= 0:
            inside = self._inside(anchors.boxes, batch.sizes)
            positive, negative = positive & inside, negative & inside
        keys = random_keys(batch.seeds, anchors.ids[None])
        index, positive, sampled = self.sampler(keys, positive, negative)

        output = self.head.at(pyramid, index).float()
        target = BoxCoder().encode(take(batch.boxes, slot.gather(1, index)), anchors.boxes[index])
        logits, wanted = output[..., 0], positive.float()
        objectness = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        offsets = F.smooth_l1_loss(output[..., 1:], target, beta=1 / 9, reduction="none").sum(-1)
        return {
            "loss_objectness": SumAndCount(masked_sum(objectness, sampled), sampled.sum()),
            "loss_rpn_box_reg": SumAndCount(masked_sum(offsets, positive), sampled.sum()),
            "positive_anchors": SumAndCount(positive.sum(), sampled.sum()),
        }

    def _inside(self, anchors: Tensor, sizes: Tensor) -> Tensor:
        corners = self.anchor_generator.geometry.corners(anchors)
        limit = sizes.flip(-1)[:, None] + self.straddle
        return (corners[:, :2] >= -self.straddle).all(-1) & (corners[:, 2:] < limit).all(-1)


def _recalls(proposals: Proposals, batch: Batch, mode: ExecutionMode) -> dict[str, SumAndCount]:
    """A thousand proposals overlap most large objects by chance, hence the stricter second."""
    *_, iou = mode.best_overlaps(batch.boxes, batch.valid, proposals.boxes, False)
    *_, top_iou = mode.best_overlaps(batch.boxes, batch.valid, proposals.boxes[:, :100], False)
    objects = batch.valid.sum(1)
    return {
        "proposal_recall": SumAndCount((iou >= 0.5).sum(), objects.sum()),
        "top_proposal_recall": SumAndCount((top_iou >= 0.7).sum(), objects.clamp(max=100).sum()),
    }
