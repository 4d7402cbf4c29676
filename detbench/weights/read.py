"""Tells a weights file's format by its content, and reads it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from detbench.errors import InputError, some
from detbench.weights.containers import open_container
from detbench.weights.formats import (
    caffe2,
    detectron2_resnet,
    imported,
    native,
    torchvision_resnet,
    transformers_resnet,
)
from detbench.weights.record import Weights
from detbench.weights.sources import fetch


def read_weights(source: str) -> Weights:
    """Read anything that `MODEL.WEIGHT` can name."""
    return parse_weights(source, open_container(fetch(source)))


def parse_weights(source: str, content: Any) -> Weights:
    content = content if isinstance(content, dict) else {}
    wrapped = (content.get(name) for name in ("model", "state_dict", "blobs"))
    state = next((inner for inner in wrapped if isinstance(inner, dict)), content)
    arrays = {k: x for k, x in state.items() if isinstance(x, Tensor | np.ndarray)}
    tensors = {_text(k).removeprefix("module."): _tensor(x) for k, x in arrays.items()}
    if "format_version" in content:
        return native.read_ours(source, content, tensors)
    weights = (
        caffe2.read(source, tensors)
        or native.read_state_dict(source, tensors, getattr(state, "_metadata", None))
        or imported.read_torchvision(source, tensors)
        or imported.read_detectron2(source, tensors, content.get("__author__"))
        or torchvision_resnet.read(source, tensors)
        or transformers_resnet.read(source, tensors)
        or detectron2_resnet.read(source, tensors, content.get("__author__"))
    )
    if weights is None:
        found = f"Its tensors are {some(tensors, 3)}" if tensors else "It has no named tensors"
        raise InputError(
            f"{source} holds no ResNet backbone that detbench knows. {found}. Use a ResNet from "
            "torchvision, timm, transformers or Caffe2, or a detector of detbench, "
            "maskrcnn-benchmark, torchvision or detectron2."
        )
    return weights


def _text(name: object) -> str:
    return name.decode("latin1") if isinstance(name, bytes) else str(name)


def _tensor(value: Any) -> Tensor:
    tensor = value.detach() if isinstance(value, Tensor) else torch.from_numpy(value.copy())
    return tensor.float() if tensor.is_floating_point() else tensor
