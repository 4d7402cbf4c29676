"""What the sampler decides about each batch, before any image is decoded."""

from typing import NamedTuple

from detbench.data.images.resize import Size
from detbench.data.tiles.grid import Tile


class Placement(NamedTuple):
    """How one source image appears in a sample."""

    image: int  # index into the training set
    size: Size  # after resizing and turning
    flip_x: bool = False
    flip_y: bool = False
    tile: Tile | None = None  # the part that is shown, if not all
    turn: int = 0  # 1 is a quarter turn anticlockwise, and -1 clockwise
    offset: tuple[int, int] = (0, 0)  # x and y in the sample, of a source that is pasted


class SamplePlan(NamedTuple):
    """All that decides one training sample, known without decoding an image.

    `Renderer` turns it into pixels and targets.
    """

    sources: tuple[Placement, ...]  # The objects of any after the first are pasted into it.
    size: Size  # of the finished sample, before padding
    max_objects: int  # an upper bound, from which the batch gets its ground-truth slots
    seed: int  # for colour jitter, and for sampling anchors and RoIs

    @staticmethod
    def of(source: Placement, max_objects: int, seed: int) -> "SamplePlan":
        """Plan a sample that shows one image, or one tile."""
        return SamplePlan(sources=(source,), size=source.size, max_objects=max_objects, seed=seed)


class BatchPlan(NamedTuple):
    """A batch's samples, and the shapes that they are padded to."""

    samples: list[SamplePlan]
    canvas: Size
    slots: int  # ground-truth slots per image

    def shard(self, part: int, parts: int) -> "BatchPlan":
        """Return one of `parts` equal slices of the batch. It keeps the whole batch's shapes."""
        length = len(self.samples) // parts
        return self._replace(samples=self.samples[part * length : (part + 1) * length])
