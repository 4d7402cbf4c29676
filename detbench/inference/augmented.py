"""Test-time augmentation: the boxes from several views of an image go through one NMS."""

from dataclasses import dataclass

from torch import Tensor

from detbench.data.images.resize import Size
from detbench.inference.pipeline import ImageBatch, InferencePipeline, Resizer
from detbench.structures import Detections


class Unresized(Resizer):
    """Each view is resized from the original."""

    def size(self, original: Size) -> Size:
        return original


@dataclass(frozen=True)
class AugmentedPipeline(InferencePipeline):
    views: list[tuple[Resizer, bool]]  # and whether it is mirrored. The first gives the masks.

    def _find(self, batch: ImageBatch) -> tuple[Detections, Tensor]:
        model, parts = self.model, list[Detections]()
        for resizer, mirrored in self.views:
            images, sizes, _ = (x.to(model.device) for x in resizer(list(batch.images.numpy())))
            width = int(sizes[0, 1])  # A batch has one size.
            if mirrored:
                images[:, :, :width] = images[:, :, :width].flip(2)
            pyramid = model.features(images, sizes)
            if not parts:
                first, first_sizes = pyramid, sizes
            found = model.candidates(pyramid, sizes, model.postprocessor.min_score, self.mode)
            if mirrored:
                found.boxes[:, [0, 2]] = width - found.boxes[:, [2, 0]]
            boxes = model.geometry.rescale(found.boxes, sizes[0], first_sizes[0])
            parts.append(found._replace(boxes=boxes))
        kept = model.postprocessor(Detections.joined(parts), len(sizes))
        return model.predict_heads(first, kept, self.mode), first_sizes.cpu()
