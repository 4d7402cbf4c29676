"""detbench's checkpoints and maskrcnn-benchmark's, which name their tensors alike."""

from functools import reduce
from operator import getitem
from typing import Any

from torch import Tensor

from detbench.errors import InputError
from detbench.norms.frozen import FrozenBatchNorm
from detbench.weights.keymap import rename
from detbench.weights.record import BODY, CONVENTIONS, PREFERENCES, Weights

FORMAT_VERSION = 1
_WITHOUT_MASKS = [name for name in PREFERENCES if "ROI_MASK_HEAD" not in name]


def read_ours(source: str, checkpoint: dict[str, Any], tensors: dict[str, Tensor]) -> Weights:
    if checkpoint["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{source} has checkpoint format {checkpoint['format_version']}, but this detbench "
            f"reads up to {FORMAT_VERSION}. Upgrade detbench."
        )
    masks = any(name.startswith("roi_heads.mask.") for name in tensors)
    try:
        expects, suggests = (
            {name: reduce(getitem, name.split("."), checkpoint["config"]) for name in names}
            for names in (CONVENTIONS, PREFERENCES if masks else _WITHOUT_MASKS)
        )
        classes = list(checkpoint["classes"])
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{source} is a detbench checkpoint without its {error}. Use the file that training "
            "wrote, or save its `model` entry by itself."
        ) from None
    eps: Any = suggests["MODEL.BATCH_NORM.EPSILON"]
    return Weights(
        source, "a detbench checkpoint", tensors, expects, suggests, [], classes, eps, eps
    )


def read_state_dict(source: str, tensors: dict[str, Tensor], metadata: Any) -> Weights | None:
    """Read a model's state, or its body's. It tells nothing of preprocessing or classes."""
    if not any(name.endswith("stem.bn1.weight") for name in tensors):
        return None
    rules = [
        (r"(?:(?:backbone\.)?body\.)?((stem|layer\d)\..+)", BODY + r"\1"),
        (r"(?:backbone\.)?(fpn\..+)", r"backbone.\1"),
        (r"(rpn|roi_heads)\..+", r"\g<0>"),
    ]
    renamed, unused = rename(tensors, rules)
    modules = metadata.values() if isinstance(metadata, dict) else ()
    if {"version": FrozenBatchNorm._version} in modules:
        return Weights(source, "a detbench state dict", renamed, unused=unused, frozen_eps=1e-5)
    geometry = {"MODEL.GEOMETRY": "legacy"} if "rpn.head.conv.weight" in renamed else {}
    return Weights(source, "maskrcnn-benchmark", renamed, geometry, unused=unused, frozen_eps=0)
