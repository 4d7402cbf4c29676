"""Runs the lean box heads in turn, and then the other heads on the boxes that they have refined.

B: images. S: RoI slots. R: RoIs.
"""

from typing import cast

import torch
from torch import Tensor

from detbench.modeling.pooler import SelectedRoIs
from detbench.modeling.roi_heads.cascade import mean_scores, numbered_losses
from detbench.modeling.roi_heads.heads import RoIHeads
from detbench.modeling.roi_heads.lean_box import LeanBoxHead
from detbench.modeling.sampler import random_fractions, random_keys
from detbench.ops.boxes import gather_rows, sides
from detbench.ops.modes import ExecutionMode
from detbench.structures import Batch, Detections, Proposals, Pyramid, SampledRoIs, SumAndCount

# Mixed into the images' seeds, so that each draw is independent of the others.
_OBJECT_SALT = 0x1B873593CC9E2D51
_SHAKING_SALT = 0x27D4EB2F165667C5
_SAMPLING_SALT = 0x2545F4914F6CDD1D

_SHAKEN_SHARE = 1 / 3  # of the RoI slots
_MAX_SHAKE = 0.35  # A side moves by up to this share of the box's size.
# The heads after the box heads train on so many positives, plus one for each object.
_POSITIVES_PER_IMAGE = 4

# A box's score is a product with these powers. Together, they put the best threshold near 0.5.
_FOREGROUND_POWER = 0.4  # of the probability that it is no background
_FIT_POWER = 0.2  # of the proposal's expected IoU, and of the refined box's quality
_MIN_PROBABILITY = 1e-12  # keeps a division finite


class LeanRoIHeads(RoIHeads):
    """Every stage trains on the best proposals and on shaken true boxes, all of them each time."""

    @property
    def stages(self) -> list[LeanBoxHead]:
        return cast(list[LeanBoxHead], [self.box, *(self.box_stages or ())])

    def forward(
        self, pyramid: Pyramid, proposals: Proposals, batch: Batch, mode: ExecutionMode
    ) -> dict[str, SumAndCount]:
        boxes, ids, valid = self._training_boxes(proposals, batch)
        rois = SelectedRoIs.of(boxes, valid, mode)
        sizes = batch.sizes[rois.images]
        terms: dict[str, SumAndCount] = {}
        for number, stage in enumerate(self.stages, 1):
            iou, slots, _, _ = mode.best_overlaps(batch.boxes, batch.valid, boxes, False)
            found = stage(pyramid, rois, mode)
            stage_terms = stage.losses(
                found,
                objects=rois.pick(gather_rows(batch.boxes, slots)),
                labels=rois.pick(batch.labels.gather(1, slots)),
                iou=rois.pick(iou),
                valid=rois.valid_mask,
            )
            terms |= stage_terms if number == 1 else numbered_losses(stage_terms, number)
            rois = rois._replace(boxes=stage.settled(found.boxes, sizes))
            boxes = boxes.flatten(0, 1).index_copy(0, rois.rows, rois.boxes).view_as(boxes)

        samples = self._sample_refined(boxes, ids, valid, batch, mode)
        selections = self._select(samples, batch, mode)
        if not self.plugins:  # Only they would take what the box head's pooler cuts out.
            del selections["box"]
        pooled = self._pool(pyramid, selections, mode)
        features = self._extract({k: x for k, x in pooled.items() if k != "box"}, selections)
        return self._with_further_terms(terms, pyramid, selections, pooled, features, batch, mode)

    def _training_boxes(self, proposals: Proposals, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return [B, S, 4] boxes, their identities, and which of them are real."""
        num_shaken = round(self.sampler.per_image * _SHAKEN_SHARE)
        best = slice(self.sampler.per_image - num_shaken)
        has_objects = batch.valid.any(1, keepdim=True).expand(-1, num_shaken)
        boxes = torch.cat([proposals.boxes[:, best], shaken_boxes(batch, num_shaken)], 1)
        # Negative identities cannot clash with those of proposals.
        shaken_ids = -1 - torch.arange(num_shaken, device=boxes.device).expand_as(has_objects)
        ids = torch.cat([proposals.ids[:, best], shaken_ids], 1)
        return boxes, ids, torch.cat([proposals.valid[:, best], has_objects], 1)

    def _sample_refined(
        self, boxes: Tensor, ids: Tensor, valid: Tensor, batch: Batch, mode: ExecutionMode
    ) -> SampledRoIs:
        """Sample for the further heads. An image with few objects gets few positives."""
        slots, positive, negative = self.matcher(batch.boxes, batch.valid, boxes, mode)
        keys = random_keys(batch.seeds ^ _SAMPLING_SALT, ids)
        index, is_positive, is_sample = self.sampler(keys, positive & valid, negative & valid)
        quota = _POSITIVES_PER_IMAGE + batch.valid.sum(1, keepdim=True)
        is_spare = is_positive & (is_positive.cumsum(1) > quota)
        objects = slots.gather(1, index)
        labels = batch.labels.gather(1, objects) * (is_positive & ~is_spare)
        return SampledRoIs(gather_rows(boxes, index), labels, objects, is_sample & ~is_spare)

    def candidates(
        self,
        pyramid: Pyramid,
        proposals: Proposals,
        sizes: Tensor,
        min_score: Tensor | float,
        mode: ExecutionMode,
    ) -> Detections:
        """Return each proposal's refined box for each class, where it scores above `min_score`."""
        rois = SelectedRoIs.of(proposals.boxes, proposals.valid, mode)
        logits_of_stages = []
        for stage in self.stages:
            found = stage(pyramid, rois, mode)
            logits_of_stages.append(found.logits)
            rois = rois._replace(boxes=stage.settled(found.boxes, sizes[rois.images]))

        fit = rois.pick(proposals.logits).sigmoid() * found.quality.sigmoid() * rois.valid_mask
        probabilities = mean_scores(logits_of_stages)[:, 1:]
        foreground = probabilities.sum(1, keepdim=True).clamp(min=_MIN_PROBABILITY)
        box_scores = foreground**_FOREGROUND_POWER * fit[:, None] ** _FIT_POWER
        # The classes share a box's score, so at most one of them can pass 0.5.
        class_scores = box_scores * probabilities / foreground
        roi_index, class_index, scores = mode.candidates(class_scores, class_scores > min_score)
        images = rois.images[roi_index]
        return Detections(images, rois.boxes[roi_index], scores, class_index + 1, extras={})


def shaken_boxes(batch: Batch, count: int) -> Tensor:
    """Return [B, count, 4] true boxes whose sides are moved at random. The objects take turns.

    They teach the heads before the proposals are any good.
    """
    turns = torch.arange(count, device=batch.seeds.device)[None]
    first = random_keys(batch.seeds ^ _OBJECT_SALT, turns[:, :1]).long()
    num_objects = batch.valid.sum(1, keepdim=True).clamp(min=1)
    boxes = gather_rows(batch.boxes, (first + turns) % num_objects)
    draws = random_fractions(batch.seeds ^ _SHAKING_SALT, count * 5).view(len(boxes), count, 5)
    strength, moves = draws.split([1, 4], -1)
    return boxes + _MAX_SHAKE * strength * (2 * moves - 1) * sides(boxes).repeat(1, 1, 2)
