"""Run-length encodings, against pycocotools."""

import numpy as np
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask
from support.helpers import encode_rle

from detbench.data import rle

MASKS = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=40))


@given(MASKS)
def test_runs_are_read_as_pycocotools_writes_them(mask):
    runs, size = rle.parse_runs(encode_rle(mask))
    assert np.array_equal(rle.sample(runs, size[0], np.arange(size[0]), np.arange(size[1])), mask)
    x, y, w, h = coco_mask.toBbox(encode_rle(mask))
    assert rle.extent(runs, size[0]).tolist() == [x, y, x + w, y + h]
