"""detbench's checkpoints and maskrcnn-benchmark's, which name their tensors alike."""

from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any

from torch import Tensor, nn

from detbench.errors import InputError
from detbench.norms.frozen import FrozenBatchNorm
from detbench.norms.kinds import has_statistics
from detbench.weights.formats.keymap import rename
from detbench.weights.record import (
    BODY,
    CONVENTIONS,
    PREFERENCES,
    RETINA_TOWER,
    StoredSettings,
    Weights,
    untracked_norms,
)

FORMAT_VERSION = 1
# A section's settings mean something only if the file has a tensor with this start.
_READERS = {
    "RPN": "rpn.head.conv.",
    "RETINANET": RETINA_TOWER,
    "FPN": "backbone.fpn.",
    "ROI_HEADS": "roi_heads.",
    **{f"ROI_{x.upper()}_HEAD": f"roi_heads.{x}." for x in ("box", "mask", "keypoint")},
}


def portable_state(
    model: nn.Module, settings: StoredSettings, classes: list[str]
) -> dict[str, Any]:
    """Return the entries of a checkpoint that prediction needs."""
    state = model.state_dict()
    for name, tensor in state.items():
        state[name] = tensor.cpu().contiguous()
    norms = {name: x for name, x in model.named_modules() if has_statistics(x)}
    return {
        "format_version": FORMAT_VERSION,
        "model": state,
        "config": settings["config"],
        "derived": settings["derived"],
        "classes": classes,
        "plugins": settings["plugins"],
        "norm_eps": {name: float(getattr(x, "eps", 1e-5)) for name, x in norms.items()},
    }


def read_ours(source: str, checkpoint: dict[str, Any], tensors: dict[str, Tensor]) -> Weights:
    if checkpoint["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{source} has checkpoint format {checkpoint['format_version']}, but this detbench "
            f"reads up to {FORMAT_VERSION}. Upgrade detbench."
        )
    starts = {name: _READERS.get(name.split(".")[1], "") for name in PREFERENCES}
    used = [name for name, start in starts.items() if any(x.startswith(start) for x in tensors)]
    try:
        expects, suggests = (
            {name: reduce(getitem, name.split("."), checkpoint["config"]) for name in names}
            for names in (CONVENTIONS, used)
        )
        classes, norm_eps = list(checkpoint["classes"]), dict(checkpoint["norm_eps"])
        stored = StoredSettings(
            config=checkpoint["config"],
            derived=checkpoint["derived"],
            plugins=checkpoint.get("plugins", []),
        )
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{source} is a detbench checkpoint without its {error}. Use the file that training "
            "wrote, or save its `model` entry by itself."
        ) from None
    frozen = untracked_norms(tensors)
    weights = Weights(source, "a detbench checkpoint", tensors, expects, suggests, stored=stored)
    return replace(weights, classes=classes, norm_eps=norm_eps, frozen_norms=frozen)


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
    frozen = untracked_norms(renamed)
    weights = Weights(source, "maskrcnn-benchmark", renamed, unused=unused, frozen_norms=frozen)
    # Without an epsilon, no network could have run with a variance of practically 0.
    needs_eps = any(renamed[f"{layer}.running_var"].min() < 1e-20 for layer in frozen)
    if needs_eps or {"version": FrozenBatchNorm._version} in modules:
        doubt = "Unlike a checkpoint, a state dict does not hold its preprocessing"
        return replace(weights, format="a detbench state dict", doubt=doubt)
    geometry = {"MODEL.GEOMETRY": "legacy"} if "rpn.head.cls_logits.weight" in renamed else {}
    return replace(weights, expects=geometry, norm_eps=dict.fromkeys(frozen, 0.0))
