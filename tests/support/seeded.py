"""Weights and an image with which any library's detector finds objects."""

import zlib

import numpy as np
import torch


def seeded_image():
    """Its sides are no multiples of 32, and the padded ones none of 64."""
    blocks = np.random.RandomState(0).randint(0, 256, (10, 14, 3)).astype(np.uint8)
    return blocks.repeat(15, 0).repeat(15, 1)


def seeded_state(shapes, pixel_scale):
    """Keep activations near 1 through every layer, given inputs of about `pixel_scale`."""
    state = {}
    for name, shape in shapes.items():
        random = np.random.RandomState(zlib.crc32(name.encode()))
        if len(shape) > 1:
            gain = 0.2 if "anchor_deltas" in name or "rpn.head.bbox" in name else 1.2
            values = random.standard_normal(shape) * gain / np.prod(shape[1:]) ** 0.5
            values /= pixel_scale if shape[1:] == [3, 7, 7] else 1
        elif name.endswith(("running_var", "weight")):
            values = random.uniform(0.7, 1.3, shape) * (
                0.2 if "conv3.norm.w" in name or "bn3.w" in name else 1
            )
        else:
            values = random.normal(0, 0.05, shape)
        state[name] = torch.from_numpy(np.asarray(values, np.float32))
    return state
