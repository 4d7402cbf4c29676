"""Pictures of a training batch as the model gets it: resized, flipped, jittered and padded."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from detbench.data import rle
from detbench.data.loader.batches import BatchMaker
from detbench.data.sampler import BatchPlan
from detbench.ops.masks import crop_masks
from detbench.report.drawing import Mark, draw
from detbench.structures import Batch

SAMPLES = 8


def draw_samples(
    make_batch: BatchMaker, plans: Iterable[BatchPlan], folder: Path, count: int = SAMPLES
) -> None:
    """Draw the first images of these batches."""
    folder.mkdir(parents=True, exist_ok=True)
    singles = (plan._replace(samples=[view]) for plan in plans for view in plan.samples)
    for number, plan in enumerate(islice(singles, count), 1):
        batch, classes = make_batch(plan), make_batch.dataset.classes
        labels = batch.labels[batch.valid].tolist()
        marks = [_mark(batch, slot, label, classes[label - 1]) for slot, label in enumerate(labels)]
        draw(batch.images[0].numpy(), marks, longest=800).save(folder / f"sample_{number}.jpg")


def _mark(batch: Batch, slot: int, label: int, name: str) -> Mark:
    x1, y1, x2, y2 = batch.boxes[0, slot].tolist()
    mask, (height, width) = None, batch.images.shape[1:3]
    if batch.masks[0, slot].any():  # Through the function that cuts the mask head's targets
        window = batch.mask_windows[0, slot]
        left, top = window[:2].floor().clamp(min=0).long().tolist()
        side = min(int((window[2:] - window[:2]).max()) + 2, max(height, width))
        square = torch.tensor([[left, top, left + side, top + side]]).float()
        bitmaps = batch.masks[0], batch.mask_windows[0]
        (patch,) = crop_masks(*bitmaps, torch.tensor([slot]), square, side)
        patch = patch[: max(height - top, 0), : max(width - left, 0)].numpy()
        x, y = np.nonzero(np.diff(patch.T, prepend=False, append=False))
        edges = (x + left) * height + y + top
        (mask,) = rle.compress_edges(np.zeros_like(edges), edges, np.array([[height, width]]))
    points = batch.keypoints[0, slot].tolist()
    return Mark(label, name, None, (x1, y1, x2 - x1, y2 - y1), mask, points)
