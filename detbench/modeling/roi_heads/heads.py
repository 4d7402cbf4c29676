"""Samples RoIs from the proposals, and runs each head on them."""

import torch
from torch import Tensor, nn

from detbench.errors import InputError
from detbench.modeling.matcher import Matcher
from detbench.modeling.pooler import SelectedRoIs
from detbench.modeling.roi_heads.box import BoxHead
from detbench.modeling.roi_heads.keypoint import KeypointHead
from detbench.modeling.roi_heads.mask import MaskHead
from detbench.modeling.roi_heads.plugin import plugin_extras, plugin_terms
from detbench.modeling.sampler import Sampler, random_keys
from detbench.ops.boxes import take
from detbench.ops.modes import ExecutionMode
from detbench.structures import (
    Batch,
    Detections,
    PooledRoIs,
    Proposals,
    Pyramid,
    SampledRoIs,
    SumAndCount,
)

_CHUNK = 256


class RoIHeads(nn.Module):
    def __init__(
        self,
        box: BoxHead,
        mask: MaskHead | None,
        keypoint: KeypointHead | None,
        plugins: dict[str, nn.Module],
        *,
        matcher: Matcher,
        sampler: Sampler,
        fields: tuple[str, ...],
    ) -> None:
        """`fields` names the last axis of `Batch.fields`, for the plug-ins' heads."""
        super().__init__()
        self.box, self.mask, self.keypoint = box, mask, keypoint
        self.matcher, self.sampler, self.fields = matcher, sampler, fields
        self.shares = mask is not None and mask.feature_extractor is box.feature_extractor
        for name, head in plugins.items():
            if hasattr(self, name) or not name.isidentifier():
                raise InputError(
                    f"A RoI head cannot be called {name!r}. Use another, of letters and _."
                )
            self.add_module(name, head)
        self.plugins = list(plugins)

    def forward(
        self, pyramid: Pyramid, proposals: Proposals, batch: Batch, mode: ExecutionMode
    ) -> dict[str, SumAndCount]:
        samples = self._sample(proposals, batch, mode)
        leading = SampledRoIs(*[field[:, : self.sampler.max_positives] for field in samples])
        chosen = {"box": SelectedRoIs.of(samples.boxes, samples.valid, mode)}
        for name, head in (("mask", self.mask), ("keypoint", self.keypoint)):
            if head is not None:
                chosen[name] = SelectedRoIs.of(leading.boxes, head.wanted(leading, batch), mode)

        apart = [name for name in chosen if not (name == "mask" and self.shares)]
        requests = [
            getattr(self, x).pooler.request(chosen[x].boxes, chosen[x].images) for x in apart
        ]
        pooled = dict(zip(apart, mode.roi_align(pyramid, requests), strict=True))
        features = {
            x: getattr(self, x).feature_extractor(pooled[x], chosen[x].valid) for x in apart
        }
        if self.shares:  # The box head has computed the mask head's features among its own.
            own = chosen["mask"]
            rows = own.images * samples.valid.shape[1] + own.rows % leading.valid.shape[1]
            features["mask"] = features["box"][torch.searchsorted(chosen["box"].rows, rows)]

        losses: dict[str, SumAndCount] = {}
        for name, own in chosen.items():
            slots = samples if name == "box" else leading
            losses.update(getattr(self, name)(features[name], own, slots, batch))
        for name in self.plugins:
            rois = self._for_plugins(pooled["box"], chosen["box"], samples, batch)
            losses.update(plugin_terms(name, getattr(self, name), rois, taken=losses))
        return losses

    def _for_plugins(
        self, pooled: Tensor, chosen: SelectedRoIs, samples: SampledRoIs, batch: Batch
    ) -> PooledRoIs:
        labels = samples.labels.flatten()[chosen.rows]
        values = take(batch.fields, samples.objects).flatten(0, 1)[chosen.rows]
        fields = {x: values[:, i].masked_fill(labels == 0, -1) for i, x in enumerate(self.fields)}
        return PooledRoIs(pooled, chosen.boxes, labels, chosen.valid, fields)

    def predict_heads(self, pyramid: Pyramid, found: Detections, mode: ExecutionMode) -> Detections:
        """Add what the heads after the box head say, a few hundred detections at a time."""
        starts = range(0, 1 if torch.compiler.is_exporting() else len(found.boxes) or 1, _CHUNK)
        chunks = [found.rows(slice(i, i + _CHUNK)) for i in starts] if starts[1:] else [found]
        return Detections.joined(
            [x._replace(extras=self._extras(pyramid, x, mode)) for x in chunks]
        )

    def _extras(
        self, pyramid: Pyramid, found: Detections, mode: ExecutionMode
    ) -> dict[str, Tensor]:
        extras: dict[str, Tensor] = {}
        for head in (self.mask, self.keypoint):
            extras |= {} if head is None else head.detect(pyramid, found, mode)
        for name in (x for x in self.plugins if hasattr(getattr(self, x), "detect")):
            pooled = self.box.pooler(pyramid, found.boxes, found.images, mode)
            rois = PooledRoIs(pooled, found.boxes, found.labels, None, {})
            extras |= plugin_extras(name, getattr(self, name), rois, taken=extras)
        return extras

    def _sample(self, proposals: Proposals, batch: Batch, mode: ExecutionMode) -> SampledRoIs:
        """Sample from the proposals and the objects' own boxes, whose identities are negative."""
        object_ids = -1 - torch.arange(batch.valid.shape[1], device=batch.valid.device)
        ids = torch.cat([proposals.ids, object_ids.expand_as(batch.valid)], 1)
        boxes = torch.cat([proposals.boxes, batch.boxes], 1)
        valid = torch.cat([proposals.valid, batch.valid], 1)
        slot, positive, negative = self.matcher(batch.boxes, batch.valid, boxes, mode)
        # Other seeds than the RPN's, or both would favour the same anchors.
        keys = random_keys(batch.seeds ^ 0x2545F4914F6CDD1D, ids)
        index, positive, sampled = self.sampler(keys, positive & valid, negative & valid)
        objects = slot.gather(1, index)
        labels = batch.labels.gather(1, objects) * positive
        return SampledRoIs(take(boxes, index), labels, objects, sampled)
