"""Samples RoIs from the proposals, and runs each head on them."""

import torch
from torch import nn

from detbench.modeling.matcher import Matcher
from detbench.modeling.roi_heads.box import BoxHead
from detbench.modeling.roi_heads.mask import MaskHead
from detbench.modeling.sampler import Sampler, random_keys
from detbench.ops.boxes import take
from detbench.ops.ways import Way
from detbench.structures import Batch, Detections, Proposals, Pyramid, Samples, Tally

_CHUNK = 256


class RoIHeads(nn.Module):
    def __init__(
        self, box: BoxHead, mask: MaskHead | None, *, matcher: Matcher, sampler: Sampler
    ) -> None:
        super().__init__()
        self.box, self.mask, self.matcher, self.sampler = box, mask, matcher, sampler

    def forward(
        self, pyramid: Pyramid, proposals: Proposals, batch: Batch, way: Way
    ) -> dict[str, Tally]:
        samples = self._sample(proposals, batch)
        losses = self.box(pyramid, samples, batch, way)
        if self.mask is not None:
            leading = Samples(*[field[:, : self.sampler.most_positives] for field in samples])
            losses.update(self.mask(pyramid, leading, batch, way))
        return losses

    def describe(self, pyramid: Pyramid, found: Detections, way: Way) -> Detections:
        """Add what the heads after the box head say, a few hundred detections at a time."""
        if self.mask is None:
            return found
        starts = range(0, 1 if torch.compiler.is_exporting() else len(found.boxes) or 1, _CHUNK)
        chunks = [found.rows(slice(i, i + _CHUNK)) for i in starts] if starts[1:] else [found]
        parts = [self.mask.detect(pyramid, chunk, way) for chunk in chunks]
        return found._replace(extras={k: torch.cat([x[k] for x in parts]) for k in parts[0]})

    def _sample(self, proposals: Proposals, batch: Batch) -> Samples:
        """Sample from the proposals and the objects' own boxes, whose identities are negative."""
        object_ids = -1 - torch.arange(batch.valid.shape[1], device=batch.valid.device)
        ids = torch.cat([proposals.ids, object_ids.expand_as(batch.valid)], 1)
        boxes = torch.cat([proposals.boxes, batch.boxes], 1)
        valid = torch.cat([proposals.valid, batch.valid], 1)
        slot, positive, negative = self.matcher(batch.boxes, batch.valid, boxes)
        # Other seeds than the RPN's, or both would favour the same anchors.
        keys = random_keys(batch.seeds ^ 0x2545F4914F6CDD1D, ids)
        index, positive, sampled = self.sampler(keys, positive & valid, negative & valid)
        objects = slot.gather(1, index)
        labels = batch.labels.gather(1, objects) * positive
        return Samples(take(boxes, index), labels, objects, sampled)
