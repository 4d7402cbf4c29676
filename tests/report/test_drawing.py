"""Pictures of detections."""

import tracemalloc

import numpy as np
from support.helpers import encode_rle

from detbench.report.drawing import Mark, draw


def test_a_large_mask_is_drawn_whole_in_little_memory():
    mask = np.zeros((3000, 4000), bool)
    mask[200:2900, 100:3900] = True
    mask[1000:1100, 700:3000] = False
    mark = Mark(1, "a", None, (0, 0, 1, 1), encode_rle(mask))
    pixels = np.zeros((*mask.shape, 3), np.uint8)
    tracemalloc.start()
    picture = draw(pixels, [mark])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * mask.size
    assert np.array_equal(np.asarray(picture)[150:, :, 0] > 0, mask[150:])
