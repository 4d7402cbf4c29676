"""Makes one of timm's models for images of any size, and finds the four outputs to take from it."""

import inspect
from typing import Any, NamedTuple

import torch

from detbench.errors import InputError, suggest

PREFIX = "timm/"
LEVEL_STRIDES = (4, 8, 16, 32)
TOKEN_STRIDE = 16  # of a plain ViT's outputs, whatever its patch size

# Transformers are built for one image size, unless their class takes one of these arguments.
_ANY_SIZE_ARGUMENTS = {"dynamic_img_size": True, "strict_img_size": False}


class Architecture(NamedTuple):
    """A model without its classifier."""

    model: Any
    indices: list[int]  # of the outputs, as the model's `forward_intermediates` counts them
    last_modules: list[str]  # for each output, the module that computes it
    patch_size: int | None  # of a plain ViT, whose outputs all have that stride


def timm_name(body: str) -> str | None:
    """Return `convnext_tiny` for `timm/convnext_tiny`, and None for a body that is not timm's."""
    return body.removeprefix(PREFIX) if body.startswith(PREFIX) else None


def check_name(name: str) -> None:
    """Refuse what is not an architecture. timm would read a name like `hf-hub:…` from the net."""
    import timm

    if name in timm.list_models():
        return
    architecture = name.partition(".")[0]
    if architecture in timm.list_models():
        fix = f"Write {PREFIX}{architecture}-FPN, and set MODEL.WEIGHT hf://timm/{name}."
    else:
        fix = f"`timm.list_models()` has the names.{suggest(name, timm.list_models())}"
    raise InputError(
        f"MODEL.BACKBONE.CONV_BODY names {name!r}, but timm {timm.__version__} has no such "
        f"architecture. {fix}"
    )


def make_architecture(name: str) -> Architecture:
    """Build with random weights. Nothing is downloaded."""
    import timm

    with torch.device("meta"):
        model_class = type(timm.create_model(name))
    if not hasattr(model_class, "prune_intermediate_layers"):
        raise unusable(name, "does not return the features of its stages")
    accepted = inspect.signature(model_class.__init__).parameters
    arguments: dict[str, Any] = {
        key: value for key, value in _ANY_SIZE_ARGUMENTS.items() if key in accepted
    }
    model: Any = timm.create_model(name, **arguments)
    _turn_dropout_off(model)

    outputs = list(model.feature_info)
    strides = [output["reduction"] for output in outputs]
    is_plain_vit = len(set(strides)) == 1
    indices = _quarters(len(outputs)) if is_plain_vit else _last_at_each_stride(name, strides)
    # A ViT's last norm is applied to each output. Elsewhere it belongs to the classifier.
    model.prune_intermediate_layers(indices, prune_norm=not is_plain_vit, prune_head=True)
    return Architecture(
        model,
        indices,
        last_modules=[outputs[index]["module"] for index in indices],
        patch_size=strides[0] if is_plain_vit else None,
    )


def unusable(name: str, reason: str) -> InputError:
    return InputError(
        f"timm's {name} {reason}, so it cannot be a detector's body. Choose another "
        f"MODEL.BACKBONE.CONV_BODY, such as {PREFIX}convnext_tiny-FPN."
    )


def _turn_dropout_off(model: Any) -> None:
    """It draws from torch's generator, so results would depend on the ranks and on resuming."""
    from timm.layers import DropPath

    for module in model.modules():
        if isinstance(module, DropPath):
            module.drop_prob = 0.0
        elif isinstance(module, torch.nn.Dropout | torch.nn.Dropout2d):
            module.p = 0.0


def _quarters(num_blocks: int) -> list[int]:
    """Return the last block of each quarter of a ViT."""
    return sorted({max(num_blocks * quarter // 4 - 1, 0) for quarter in (1, 2, 3, 4)})


def _last_at_each_stride(name: str, strides: list[int]) -> list[int]:
    index_by_stride = {stride: index for index, stride in enumerate(strides)}
    if not all(stride in index_by_stride for stride in LEVEL_STRIDES):
        raise unusable(name, f"has the strides {strides}, not all of {list(LEVEL_STRIDES)}")
    return [index_by_stride[stride] for stride in LEVEL_STRIDES]
