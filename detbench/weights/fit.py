"""Refuses weights that do not fit a model, and says what to change."""

from collections.abc import Iterable

from torch import Tensor

from detbench.errors import InputError, some
from detbench.weights.record import BODY, Weights, resnet_depth


def component_prefix(name: str) -> str:
    """Return the prefix of the component that a tensor belongs to, such as `roi_heads.box.`."""
    if name.startswith("rpn."):
        depth = 1
    elif ".head.layer4." in name:  # A C4 head's res5 can come from a file that has no heads.
        depth = 5
    else:
        depth = 2
    return ".".join(name.split(".")[:depth]) + "."


def layer_names(tensor_names: Iterable[str]) -> list[str]:
    """Return the layers that these tensors belong to, each once and in order."""
    return list(dict.fromkeys(name.rpartition(".")[0] or name for name in tensor_names))


def check_shared_tensors(weights: Weights, aliases: dict[str, str]) -> None:
    """Refuse a file that has two different values for a tensor that the model's heads share."""
    for alias, name in aliases.items():
        if alias in weights.tensors and not weights.tensors[alias].equal(weights.tensors[name]):
            raise InputError(
                f"In {weights.source}, {alias} differs from the box head's. Set "
                "MODEL.ROI_MASK_HEAD.SHARE_BOX_FEATURE_EXTRACTOR False."
            )


def check_components(
    weights: Weights,
    model_state: dict[str, Tensor],
    file_state: dict[str, Tensor],
    optional: set[str],
) -> None:
    """Refuse a file that has only part of a component, or has it in other shapes.

    A file may lack any component but the body altogether. It may also lack the `optional` tensors.
    """
    file_components = _by_component(file_state)
    for component, model_tensors in _by_component(model_state).items():
        file_tensors = file_components.get(component, {})
        if file_tensors or component == BODY:
            _check_component(weights, component, model_tensors, file_tensors, optional)


def check_nothing_reset(weights: Weights, reset: list[str]) -> None:
    """Refuse a file that leaves any tensor of the model at its initial value."""
    if reset:
        raise InputError(
            f"{weights.source} ({weights.format}) has no trained weights for "
            f"{some(layer_names(reset))}, so the model would predict at random. Give a "
            "checkpoint of a detector that was trained with this config."
        )


def check_finite(weights: Weights, tensors: dict[str, Tensor]) -> None:
    """Refuse a file with NaN or infinity in any of these tensors."""
    not_finite = [name for name, tensor in tensors.items() if not tensor.isfinite().all()]
    if not_finite:
        raise InputError(
            f"{weights.source} has NaN or infinite values in {some(not_finite, 3)}. It is probably "
            "from a run that diverged; use an earlier checkpoint."
        )


def _by_component(state: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    components: dict[str, dict[str, Tensor]] = {}
    for name, tensor in state.items():
        components.setdefault(component_prefix(name), {})[name] = tensor
    return components


def _check_component(
    weights: Weights,
    component: str,
    model_tensors: dict[str, Tensor],
    file_tensors: dict[str, Tensor],
    optional: set[str],
) -> None:
    missing_layers = layer_names(
        name for name in model_tensors if name not in file_tensors and name not in optional
    )
    extra_layers = layer_names(name for name in file_tensors if name not in model_tensors)
    faults: list[str] = []
    if missing_layers:
        faults.append(f"the file lacks {some(missing_layers, 3)}")
    if extra_layers:
        faults.append(f"the model has no place for {some(extra_layers, 3)}")
    if shape_fault := _describe_wrong_shapes(model_tensors, file_tensors):
        faults.append(shape_fault)
    if not faults:
        return

    if component == BODY:
        fix = _fix_for_depth(model_tensors, file_tensors)
    else:
        fix = _fix_for_added_norm(missing_layers, extra_layers)
    if fix is None:
        fix = "Use the settings that the file was trained with, for its widths and norms too."
    raise InputError(
        f"The weights {weights.source} ({weights.format}) do not fit the model: "
        f"{'; '.join(faults)}. {fix}"
    )


def _describe_wrong_shapes(
    model_tensors: dict[str, Tensor], file_tensors: dict[str, Tensor]
) -> str | None:
    mismatched = [
        name
        for name, tensor in model_tensors.items()
        if name in file_tensors and file_tensors[name].shape != tensor.shape
    ]
    if not mismatched:
        return None
    first, *others = mismatched
    description = (
        f"{first} is {list(file_tensors[first].shape)} in the file and "
        f"{list(model_tensors[first].shape)} in the model"
    )
    if others:
        description += f" ({len(others)} more differ)"
    return description


def _fix_for_depth(model_tensors: dict[str, Tensor], file_tensors: dict[str, Tensor]) -> str | None:
    """Return advice if the two bodies are ResNets of different depths."""
    file_depth = resnet_depth(file_tensors)
    model_depth = resnet_depth(model_tensors)
    if not file_depth or not model_depth or file_depth == model_depth:
        return None
    return (
        f"The file is a ResNet-{file_depth} and the model a ResNet-{model_depth}: set "
        f"MODEL.BACKBONE.CONV_BODY R-{file_depth}-FPN or the like, or use other weights."
    )


def _fix_for_added_norm(missing_layers: list[str], extra_layers: list[str]) -> str | None:
    """Return advice if the model has a norm where the file has none.

    A layer that gains a norm moves into a Sequential, so that `name` becomes `name.0`.
    """
    if not any(f"{layer}.0" in missing_layers for layer in extra_layers):
        return None
    return (
        "The file has no norm in that part. Unset its NORM_FUNC. To gain a norm, train with "
        "MODEL.RECALIBRATE_NORMS on, and a norm that has a weight and a bias."
    )
