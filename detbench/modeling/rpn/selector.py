"""Turns the head's outputs into a fixed number of proposal slots."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from detbench.modeling.rpn.anchors import Anchors
from detbench.ops.boxes import BoxCoder, sides, take
from detbench.ops.geometry import Geometry
from detbench.ops.modes import ExecutionMode
from detbench.structures import Proposals


@dataclass(frozen=True)
class ProposalSelector:
    before_nms: int  # per level
    after_nms: int  # per level
    total: int  # per image
    per_batch: bool  # `total` also caps the batch of one process as a whole
    nms_threshold: float
    min_size: float
    geometry: Geometry

    def __call__(
        self, outputs: list[Tensor], anchors: Anchors, sizes: Tensor, mode: ExecutionMode
    ) -> Proposals:
        """Select from each level's [B, anchors, 5] outputs, for images of [B, 2] sizes."""
        # Export keeps `min` symbolic. torch 2.11 cannot compile `sym_min` of two numbers.
        images, slots = len(sizes), min(self.before_nms, outputs[0].shape[1])
        scores, indices, deltas, first = [], [], [], 0
        for output in outputs:
            score, index = output[..., 0].float().topk(min(slots, output.shape[1]))
            spare = slots - index.shape[1]
            scores.append(F.pad(score, (0, spare), value=-math.inf))
            indices.append(F.pad(index + first, (0, spare)))
            deltas.append(F.pad(take(output, index)[..., 1:], (0, 0, 0, spare)))
            first += output.shape[1]
        score, index = torch.cat(scores, 1), torch.cat(indices, 1)
        boxes = BoxCoder().decode(torch.cat(deltas, 1), anchors.boxes[index])
        boxes = self.geometry.clip(boxes, sizes[:, None])

        # NaN fails these comparisons too.
        shortest = sides(boxes).amin(-1)
        keep = ((score > -math.inf) & (shortest > 0) & (shortest >= self.min_size)).view(-1, slots)
        if self.nms_threshold > 0:
            keep = mode.nms(boxes.view(-1, slots, 4), keep, self.nms_threshold)
        if self.after_nms < self.before_nms:
            keep = keep & (keep.cumsum(1) <= self.after_nms)

        score = score.masked_fill(~keep.view(images, -1), -math.inf)
        score, best = score.topk(min(self.total, score.shape[1]))
        valid = score > -math.inf
        if self.per_batch:
            valid = valid & (score >= score.flatten().topk(min(self.total, score.numel()))[0][-1])
        boxes = take(boxes, best).masked_fill(~valid[..., None], 0)
        ids = anchors.ids[index.gather(1, best)]
        return Proposals(boxes, score.masked_fill(~valid, 0), ids, valid)
