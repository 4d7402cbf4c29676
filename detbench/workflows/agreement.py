"""Catches ranks that were started with different settings, data or weights."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import nn

from detbench import distributed
from detbench.config.node import Config, flatten
from detbench.data.dataset import Dataset
from detbench.errors import InputError

# Nodes may differ in these. Of data and weights, the content is compared instead.
_LOCAL_KEYS = {"OUTPUT_DIR", "PLUGINS", "PATHS_CATALOG", "DATASETS.TRAIN", "DATASETS.TEST"}
_LOCAL_KEYS |= {"MODEL.WEIGHT", "MODEL.DEVICE", "DATALOADER.NUM_WORKERS"}


def check_same_config(cfg: Config) -> None:
    settings = {name: value for name, value in flatten(cfg) if name not in _LOCAL_KEYS}
    check_same(settings, "Start every node with the same config and overrides.")


def check_same_data(**groups: list[Dataset]) -> None:
    if distributed.world_size() > 1:
        found = {f"the {name} data": list(map(_describe, x)) for name, x in groups.items()}
        check_same(found, "Give every node the same annotation files.")


def check_same_start(model: nn.Module, iteration: int) -> None:
    if distributed.world_size() > 1:
        weights = _checksum(x.cpu().numpy() for x in model.state_dict().values())
        found = {"the step to start from": iteration, "the weights' checksum": weights}
        check_same(found, "Every node must see the same OUTPUT_DIR and MODEL.WEIGHT.")


def check_same(values: Mapping[str, Any], fix: str) -> None:
    first, *others = distributed.gather(values)
    for rank, theirs in enumerate(others, 1):
        if differences := [
            f"{name} is {first[name]} on rank 0, but {theirs.get(name)} on rank {rank}"
            for name in first
            if theirs.get(name) != first[name]
        ]:
            raise InputError(f"The ranks disagree: {'; '.join(differences)}. {fix}")


def _describe(dataset: Dataset) -> str:
    data = dataset.annotations
    names = np.array(data.names + data.file_names)
    arrays = data.sizes, data.first_object, data.boxes, data.classes, data.crowd, names
    return f"{len(dataset)} images and {len(data.boxes)} objects ({_checksum(arrays)})"


def _checksum(arrays: Iterable[Any]) -> str:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.tobytes(), checksum)
    return f"{checksum:08x}"
