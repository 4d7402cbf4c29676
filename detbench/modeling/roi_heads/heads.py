"""Samples RoIs from the proposals, and runs each head on them."""

from typing import NamedTuple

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
from detbench.ops.boxes import gather_rows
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

# Mixed into the images' seeds. With the RPN's own seeds, both would favour the same anchors.
_SAMPLING_SALT = 0x2545F4914F6CDD1D
_DETECTIONS_AT_ONCE = 256  # bounds the memory of the heads that run on detections


class _Selection(NamedTuple):
    """What one head trains on."""

    samples: SampledRoIs  # the slots that it chooses from
    rois: SelectedRoIs  # those that it runs on


class RoIHeads(nn.Module):
    """The box head, the optional mask and keypoint heads, and any heads from plug-ins."""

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
        self.box = box
        self.mask = mask
        self.keypoint = keypoint
        self.matcher = matcher
        self.sampler = sampler
        self.fields = fields
        # In C4 models, the mask head can reuse the box head's res5 features.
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
        """Return the loss terms of all heads."""
        samples = self._sample(proposals, batch, mode, salt=_SAMPLING_SALT)
        selections = self._select(samples, batch, mode)
        pooled = self._pool(pyramid, selections, mode)
        return self._run_heads(pooled, selections, batch)

    def _sample(
        self, proposals: Proposals, batch: Batch, mode: ExecutionMode, *, salt: int
    ) -> SampledRoIs:
        """Sample from the proposals and the ground-truth boxes. Each salt gives its own draw."""
        # Negative identities cannot clash with those of anchors.
        object_ids = -1 - torch.arange(batch.valid.shape[1], device=batch.valid.device)
        ids = torch.cat([proposals.ids, object_ids.expand_as(batch.valid)], 1)
        boxes = torch.cat([proposals.boxes, batch.boxes], 1)
        valid = torch.cat([proposals.valid, batch.valid], 1)
        matched_slots, positive, negative = self.matcher(batch.boxes, batch.valid, boxes, mode)
        keys = random_keys(batch.seeds ^ salt, ids)
        index, is_positive, is_sample = self.sampler(keys, positive & valid, negative & valid)
        objects = matched_slots.gather(1, index)
        labels = batch.labels.gather(1, objects) * is_positive
        return SampledRoIs(gather_rows(boxes, index), labels, objects, is_sample)

    def _select(
        self, samples: SampledRoIs, batch: Batch, mode: ExecutionMode
    ) -> dict[str, _Selection]:
        """Choose the samples that each built-in head trains on, by the head's name."""
        box_rois = SelectedRoIs.of(samples.boxes, samples.valid, mode)
        selections = {"box": _Selection(samples, box_rois)}
        # Positives come first, so the leading slots hold them all.
        leading = SampledRoIs(*[field[:, : self.sampler.max_positives] for field in samples])
        for name, head in (("mask", self.mask), ("keypoint", self.keypoint)):
            if head is not None:
                rois = SelectedRoIs.of(leading.boxes, head.trains_on(leading, batch), mode)
                selections[name] = _Selection(leading, rois)
        return selections

    def _pool(
        self, pyramid: Pyramid, selections: dict[str, _Selection], mode: ExecutionMode
    ) -> dict[str, Tensor]:
        """Pool for all heads in one call. A mask head that shares features needs no pooling."""
        requests = {}
        for name, selection in selections.items():
            if name == "mask" and self.shares:
                continue
            pooler = getattr(self, name).pooler
            requests[name] = pooler.request(selection.rois.boxes, selection.rois.images)
        pooled = mode.roi_align(pyramid, list(requests.values()))
        return dict(zip(requests, pooled, strict=True))

    def _run_heads(
        self, pooled: dict[str, Tensor], selections: dict[str, _Selection], batch: Batch
    ) -> dict[str, SumAndCount]:
        features = {}
        for name, head_input in pooled.items():
            extractor = getattr(self, name).feature_extractor
            features[name] = extractor(head_input, selections[name].rois.valid)
        if self.shares:
            features["mask"] = features["box"][_rows_among(selections["mask"], selections["box"])]

        terms: dict[str, SumAndCount] = {}
        for name, selection in selections.items():
            head = getattr(self, name)
            terms.update(head(features[name], selection.rois, selection.samples, batch))
        for name in self.plugins:
            rois = self._plugin_input(pooled["box"], selections["box"], batch)
            terms.update(plugin_terms(name, getattr(self, name), rois, taken=terms))
        return terms

    def _plugin_input(self, pooled: Tensor, selection: _Selection, batch: Batch) -> PooledRoIs:
        """Give the box head's RoIs the labels and annotated fields of their objects."""
        samples, rois = selection
        labels = rois.pick(samples.labels)
        values = rois.pick(gather_rows(batch.fields, samples.objects))
        fields = {
            name: values[:, column].masked_fill(labels == 0, -1)
            for column, name in enumerate(self.fields)
        }
        return PooledRoIs(pooled, rois.boxes, labels, rois.valid, fields)

    def predict_heads(
        self, pyramid: Pyramid, detections: Detections, mode: ExecutionMode
    ) -> Detections:
        """Add masks, keypoints and the outputs of plug-in heads to the detections."""
        results = []
        for chunk in _in_chunks(detections):
            extras = self._predict_extras(pyramid, chunk, mode)
            results.append(chunk._replace(extras=extras))
        return Detections.joined(results)

    def _predict_extras(
        self, pyramid: Pyramid, detections: Detections, mode: ExecutionMode
    ) -> dict[str, Tensor]:
        extras: dict[str, Tensor] = {}
        for head in (self.mask, self.keypoint):
            if head is not None:
                extras |= head.detect(pyramid, detections, mode)
        for name in self.plugins:
            plugin = getattr(self, name)
            if hasattr(plugin, "detect"):
                pooled = self.box.pooler(pyramid, detections.boxes, detections.images, mode)
                rois = PooledRoIs(
                    pooled, detections.boxes, detections.labels, valid=None, fields={}
                )
                extras |= plugin_extras(name, plugin, rois, taken=extras)
        return extras


def _rows_among(subset: _Selection, whole: _Selection) -> Tensor:
    """Return the index of each RoI of `subset`, taken from the leading slots, among `whole`'s."""
    slot = subset.rois.rows % subset.samples.valid.shape[1]
    rows = subset.rois.images * whole.samples.valid.shape[1] + slot
    return torch.searchsorted(whole.rois.rows, rows)


def _in_chunks(detections: Detections) -> list[Detections]:
    """Split the detections. An exported graph cannot know their number, and takes all at once."""
    if torch.compiler.is_exporting() or len(detections.boxes) <= _DETECTIONS_AT_ONCE:
        return [detections]
    starts = range(0, len(detections.boxes), _DETECTIONS_AT_ONCE)
    return [detections.rows(slice(start, start + _DETECTIONS_AT_ONCE)) for start in starts]
