"""Test-time augmentation: the boxes from several views of an image go through one NMS."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from detbench.data.images.resize import Size
from detbench.inference.pipeline import ImageBatch, InferencePipeline, Resizer
from detbench.structures import Detections, Pyramid


class ImageView(NamedTuple):
    """One size of an image, which may be flipped horizontally."""

    resizer: Resizer
    flipped: bool


class IdentityResizer(Resizer):
    """Batches images without resizing or padding, so that each view starts from the original."""

    def __init__(self) -> None:
        super().__init__(short_side=0, max_side=0, size_divisibility=1)

    def size(self, original: Size) -> Size:
        return original


@dataclass(frozen=True)
class AugmentedPipeline(InferencePipeline):
    """Detects boxes in every view. Masks and other heads' outputs come from the first view."""

    views: list[ImageView]

    def _detect(self, batch: ImageBatch) -> tuple[Detections, Tensor]:
        model = self.model
        candidates_by_view: list[Detections] = []
        for index, view in enumerate(self.views):
            candidates, pyramid, sizes = self._run_view(view, batch)
            if index == 0:
                first_pyramid = pyramid
                first_sizes = sizes
            boxes = model.geometry.rescale(candidates.boxes, sizes[0], first_sizes[0])
            candidates_by_view.append(candidates._replace(boxes=boxes))
        merged = model.postprocessor(Detections.joined(candidates_by_view), len(first_sizes))
        return model.predict_heads(first_pyramid, merged, first_sizes, self.mode), first_sizes.cpu()

    def _run_view(self, view: ImageView, batch: ImageBatch) -> tuple[Detections, Pyramid, Tensor]:
        """Return a view's boxes before NMS, flipped back, with its features and [B, 2] sizes."""
        model = self.model
        resized = view.resizer(list(batch.images.numpy()))
        images = resized.images.to(model.device)
        sizes = resized.sizes.to(model.device)
        width = int(sizes[0, 1])  # The batch was not padded, so its images have one size.
        if view.flipped:
            images[:, :, :width] = images[:, :, :width].flip(2)
        pyramid = model.features(images, sizes)
        candidates = model.candidates(pyramid, sizes, model.postprocessor.min_score, self.mode)
        if view.flipped:
            candidates.boxes[:, [0, 2]] = width - candidates.boxes[:, [2, 0]]
        return candidates, pyramid, sizes
