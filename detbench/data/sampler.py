"""Decides every global batch from the seed and the annotated sizes alone.

Each rank runs the same planner and loads its own slice, so that neither the number of processes
nor of workers changes a batch, and a resumed run needs no saved generator.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detbench.data.images.resize import Size, padded_size, resized_size


class Placement(NamedTuple):
    """How one source image appears in a sample."""

    image: int  # index into the training set
    size: Size  # after resizing
    flip_x: bool = False
    flip_y: bool = False


class SamplePlan(NamedTuple):
    """All that decides one training sample, known without decoding an image."""

    sources: tuple[Placement, ...]  # one; a mosaic or copy-paste would have more
    size: Size
    max_objects: int  # an upper bound
    seed: int  # for colour jitter, and for sampling anchors and RoIs

    @staticmethod
    def of(source: Placement, max_objects: int, seed: int) -> "SamplePlan":
        """Plan a sample that shows one whole image."""
        return SamplePlan((source,), source.size, max_objects, seed)


class BatchPlan(NamedTuple):
    samples: list[SamplePlan]
    canvas: Size
    slots: int  # ground-truth slots per image

    def share(self, part: int, parts: int) -> "BatchPlan":
        length = len(self.samples) // parts
        return self._replace(samples=self.samples[part * length : (part + 1) * length])


@dataclass(frozen=True)
class GlobalBatchSampler:
    sizes: NDArray[np.int64]  # [N, 2]
    object_counts: NDArray[np.int64]  # [N]
    batch_size: int
    seed: int
    short_sides: tuple[int, ...]
    longest_side: int
    flip_x: float
    flip_y: float
    group_by_aspect: bool
    multiple: int
    canvases: tuple[Size, ...] = ()  # smallest first; none: pad tightly
    min_slots: int = 1

    def plans(self, start: int = 0) -> Iterator[BatchPlan]:
        """Yield the batch of each step from `start` on, without end."""
        for step, images in islice(enumerate(self._batches()), start, None):
            random, views = np.random.default_rng([self.seed, 1, step]), []
            for image in images:
                short = self.short_sides[random.integers(len(self.short_sides))]
                flips = random.random() < self.flip_x, random.random() < self.flip_y
                seed = int(random.integers(2**62))
                source = Placement(image, self._resized(image, short), *flips)
                views.append(SamplePlan.of(source, int(self.object_counts[image]), seed))
            tight = self._cover([view.size for view in views])
            roomy = (x for x in self.canvases if x[0] >= tight[0] and x[1] >= tight[1])
            canvas = next(roomy, tight)
            yield BatchPlan(
                views, canvas, max(self.min_slots, int(self.object_counts[images].max()))
            )

    def padding(self) -> float:
        """Return the share of padding in the first batches' pixels."""
        pairs = [(x.size, plan.canvas) for plan in islice(self.plans(), 200) for x in plan.samples]
        own, padded = np.prod(pairs, axis=2).sum(0)
        return 1 - own / padded

    def with_canvases(self, most: int) -> "GlobalBatchSampler":
        """Pad to a few fixed sizes: one that holds each aspect group, then those that save most."""
        if most == 0:
            return self
        _, distinct = np.unique(self.sizes, axis=0, return_index=True)
        groups = [distinct[self._groups()[distinct] == group] for group in (0, 1)]
        largest = [[self._resized(i, s) for i in x for s in set(self.short_sides)] for x in groups]
        chosen = list({self._cover(sizes) for sizes in largest if sizes})
        if most < len(chosen):
            chosen = [self._cover(chosen)]
        # A fixed seed, so that runs which differ only in theirs pad alike.
        tight = np.array([plan.canvas for plan in islice(replace(self, seed=0).plans(), 500)])

        def pixels(canvases: list[Size]) -> float:
            fits = (tight[:, None] <= np.array(canvases)).all(-1)
            return float(np.where(fits, np.prod(canvases, axis=1), np.inf).min(1).sum())

        while len(chosen) < most:
            sizes = sorted({(h, w) for h, w in tight.tolist()})
            best = min(sizes, key=lambda x: pixels([*chosen, x]))
            if pixels([*chosen, best]) > 0.97 * pixels(chosen):
                break  # Too little gain to be worth compiling.
            chosen.append(best)
        return replace(self, canvases=tuple(sorted(chosen, key=lambda x: (x[0] * x[1], x))))

    def _batches(self) -> Iterator[list[int]]:
        """Shuffle each epoch. What is left of a group waits for the next, so none is lost."""
        groups, waiting = self._groups().tolist(), [list[int](), list[int]()]
        for epoch in count():
            order = np.random.default_rng([self.seed, 0, epoch]).permutation(len(groups))
            for image in order.tolist():
                waiting[groups[image]].append(image)
                if len(waiting[groups[image]]) == self.batch_size:
                    yield waiting[groups[image]]
                    waiting[groups[image]] = []

    def _groups(self) -> NDArray[np.int64]:
        return ((self.sizes[:, 0] >= self.sizes[:, 1]) & self.group_by_aspect).astype(np.int64)

    def _resized(self, image: int, short: int) -> Size:
        height, width = self.sizes[image].tolist()
        return resized_size((height, width), short, self.longest_side)

    def _cover(self, sizes: list[Size]) -> Size:
        return padded_size((max(h for h, _ in sizes), max(w for _, w in sizes)), self.multiple)
