"""Catches ranks that were started with different settings, data or weights.

Call each check on all ranks.
"""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from detbench import distributed
from detbench.config.node import Config, flatten
from detbench.data.dataset import Dataset
from detbench.runtime.process_group import check_same

# Nodes may differ in these. Of data and weights, the content is compared instead.
_LOCAL_KEYS = {
    "OUTPUT_DIR",
    "PLUGINS",
    "PATHS_CATALOG",
    "DATASETS.TRAIN",
    "DATASETS.TEST",
    "MODEL.WEIGHT",
    "MODEL.DEVICE",
    "DATALOADER.NUM_WORKERS",
}


def check_same_config(cfg: Config) -> None:
    settings = {name: value for name, value in flatten(cfg) if name not in _LOCAL_KEYS}
    check_same(settings, "Start every node with the same config and overrides.")


def check_same_data(train_sets: list[Dataset], test_sets: list[Dataset]) -> None:
    if distributed.world_size() > 1:
        descriptions = {
            "the training data": [_describe(dataset) for dataset in train_sets],
            "the test data": [_describe(dataset) for dataset in test_sets],
        }
        check_same(descriptions, "Give every node the same annotation files.")


def check_same_start(model: nn.Module, iteration: int) -> None:
    if distributed.world_size() > 1:
        checksum = _checksum(tensor.cpu().numpy() for tensor in model.state_dict().values())
        start = {"the step to start from": iteration, "the weights' checksum": checksum}
        check_same(start, "Every node must see the same OUTPUT_DIR and MODEL.WEIGHT.")


def _describe(dataset: Dataset) -> str:
    data = dataset.annotations
    names = np.array(data.names + data.file_names)
    arrays = (data.sizes, data.first_object, data.boxes, data.classes, data.crowd, names)
    return f"{len(dataset)} images and {len(data.boxes)} objects ({_checksum(arrays)})"


def _checksum(arrays: Iterable[NDArray[Any]]) -> str:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.tobytes(), checksum)
    return f"{checksum:08x}"
