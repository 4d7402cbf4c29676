"""Copies weights into a model. Anything that would leave it silently half random is an error."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from detbench.console import log
from detbench.errors import InputError, some
from detbench.weights.norm_state import adapt_norms
from detbench.weights.placement import relocate_tensors
from detbench.weights.record import (
    BODY,
    KEYPOINTS,
    RETINA_TOWER,
    Weights,
    class_count,
    resnet_depth,
)

# Layers with one block of output rows for each class, background first.
_PER_CLASS = ("predictor.cls_score.", "predictor.bbox_pred.", "predictor.mask_fcn_logits.")
_KEYPOINTS = "roi_heads.keypoint.predictor."
_ANCHORS = "rpn.anchor_generator."


@dataclass
class LoadReport:
    loaded: list[str] = field(default_factory=list)
    reset: list[str] = field(default_factory=list)  # the model's tensors that keep their start
    unused: list[str] = field(default_factory=list)  # the file's tensors that have no place
    kept_classes: list[str] = field(default_factory=list)  # whose rows of reset tensors loaded


def load_into(
    model: nn.Module,
    weights: Weights,
    *,
    classes: list[str] | None = None,
    whole: bool = False,
    check: bool = True,
) -> LoadReport:
    """Load what fits, and log what was loaded, reset and unused.

    Args:
        classes: the names of the model's labels. Per-class rows move to them by name.
        whole: every layer must come from the file, as for testing.
        check: if False, a norm of another kind than the file's only gets a warning.
    """
    weights, state = relocate_tensors(weights, model), model.state_dict(keep_vars=True)
    # A shared head's tensors have two names, and are loaded under the first.
    firsts = {id(x): name for name, x in reversed(state.items())}
    aliases = {name: firsts[id(x)] for name, x in state.items() if firsts[id(x)] != name}
    for alias, first in aliases.items():
        if alias in weights.tensors and not weights.tensors[alias].equal(weights.tensors[first]):
            raise InputError(
                f"In {weights.source}, {alias} differs from the box head's. Set "
                "MODEL.ROI_MASK_HEAD.SHARE_BOX_FEATURE_EXTRACTOR False."
            )
    state = {name: x.detach() for name, x in state.items() if name not in aliases}
    tensors, optional = adapt_norms(model, weights, check=check)
    tensors = {name: x for name, x in tensors.items() if name not in aliases}
    additions = (".context.", ".conv2.offset.")  # These may join pretrained layers.
    optional |= {x for x in state if x.startswith(_ANCHORS) or any(y in x for y in additions)}
    report = LoadReport(unused=list(weights.unused))
    _move_class_rows(state, tensors, weights, classes, report)
    for part in dict.fromkeys(map(_part_of, state)):
        ours = {name: x for name, x in state.items() if _part_of(name) == part}
        theirs = {name: x for name, x in tensors.items() if _part_of(name) == part}
        if ours and (theirs or part == BODY):
            _check_fit(weights, part, ours, theirs, optional)
    report.unused += [name for name in tensors if name not in state]
    report.loaded = [name for name in state if name in tensors and name not in report.reset]
    report.reset += [x for x in state if x not in tensors and not x.startswith(_ANCHORS)]
    if whole and report.reset:
        raise InputError(
            f"{weights.source} ({weights.format}) has no trained weights for "
            f"{some(_layers(report.reset))}, so the model would predict at random. Give a "
            "checkpoint of a detector that was trained with this config."
        )
    if broken := [name for name in report.loaded if not tensors[name].isfinite().all()]:
        raise InputError(
            f"{weights.source} has NaN or infinite values in {some(broken, 3)}. It is probably "
            "from a run that diverged; use an earlier checkpoint."
        )
    if any(
        not torch.allclose(tensors[x], state[x].cpu().float())
        for x in report.loaded
        if x.startswith(_ANCHORS)
    ):
        log.warning(
            f"The anchors stored in {weights.source} replace those of MODEL.RPN.ANCHOR_SIZES and "
            "ASPECT_RATIOS, which differ: its RPN was trained with them."
        )
    model.load_state_dict({name: tensors.get(name, x) for name, x in state.items()}, strict=False)
    _log(weights, report)
    return report


def _part_of(name: str) -> str:
    """A file may lack any part but the body. One that it has must be whole."""
    depth = 1 if name.startswith("rpn.") else 5 if ".head.layer4." in name else 2
    return ".".join(name.split(".")[:depth]) + "."


def _move_class_rows(
    state: dict[str, Tensor],
    tensors: dict[str, Tensor],
    weights: Weights,
    classes: list[str] | None,
    report: LoadReport,
) -> None:
    """Where the classes differ, keep the model's own rows except for classes of the same name."""
    if KEYPOINTS in state and len(tensors.get(KEYPOINTS, state[KEYPOINTS])) != len(
        state[KEYPOINTS]
    ):
        for name in (x for x in state if x.startswith(_KEYPOINTS)):
            tensors[name] = state[name].cpu()
            report.reset.append(name)
    old_count, new_count, dense = weights.class_count, class_count(state), RETINA_TOWER in state
    same_names = None in (classes, weights.classes) or classes == weights.classes
    if old_count is None or new_count is None or (old_count == new_count and same_names):
        return
    old_label = {name: label for label, name in enumerate(weights.classes or [], 1)}
    moves = {label: old_label[x] for label, x in enumerate(classes or [], 1) if x in old_label}
    report.kept_classes = [name for name in classes or [] if name in old_label]
    # RetinaNet has no background, and a row of classes for each anchor of a cell.
    layers, first = (("rpn.head.cls_logits.",), 1) if dense else (_PER_CLASS, 0)
    moves |= {0: 0} if moves and not dense else {}
    for name in [x for x in state if x in tensors and any(layer in x for layer in layers)]:
        old, new, rows = tensors[name], state[name].cpu().clone(), 4 if "bbox_pred" in name else 1
        blocks = [(-1, count + 1 - first, rows) for count in (old_count, new_count)]
        if (
            len(old) * blocks[1][1] == len(new) * blocks[0][1]
            and len(old) % (blocks[0][1] * rows) == 0
            and old.shape[1:] == new.shape[1:]
        ):
            source, target = old.unflatten(0, blocks[0]), new.unflatten(0, blocks[1])
            for label, origin in moves.items():
                target[:, label - first] = source[:, origin - first]
            tensors[name] = new
            report.reset.append(name)


def _check_fit(
    weights: Weights,
    part: str,
    ours: dict[str, Tensor],
    theirs: dict[str, Tensor],
    optional: set[str],
) -> None:
    faults = []
    if missing := [name for name in ours if name not in theirs and name not in optional]:
        faults.append(f"the file lacks {some(_layers(missing), 3)}")
    if extra := [name for name in theirs if name not in ours]:
        faults.append(f"the model has no place for {some(_layers(extra), 3)}")
    if wrong := [
        name for name in ours if name in theirs and theirs[name].shape != ours[name].shape
    ]:
        name, others = wrong[0], f" ({len(wrong) - 1} more differ)" if wrong[1:] else ""
        faults.append(
            f"{name} is {list(theirs[name].shape)} in the file and {list(ours[name].shape)} in the "
            f"model{others}"
        )
    if not faults:
        return
    fix = "Use the settings that the file was trained with, for its widths and norms too."
    if part != BODY and any(f"{x}.0" in _layers(missing) for x in _layers(extra)):
        fix = (
            "The file has no norm in that part, and a trained part cannot gain one: unset its "
            "NORM_FUNC, or start from backbone weights."
        )
    if part == BODY and 0 != resnet_depth(theirs) != resnet_depth(ours) != 0:
        fix = (
            f"The file is a ResNet-{resnet_depth(theirs)} and the model a "
            f"ResNet-{resnet_depth(ours)}: set "
            f"MODEL.BACKBONE.CONV_BODY R-{resnet_depth(theirs)}-FPN or the like, or use other "
            "weights."
        )
    raise InputError(
        f"The weights {weights.source} ({weights.format}) do not fit the model: "
        f"{'; '.join(faults)}. {fix}"
    )


def _layers(names: list[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))


def _log(weights: Weights, report: LoadReport) -> None:
    log.info(f"Loaded {len(report.loaded)} tensors from {weights.source} ({weights.format})")
    begun = set(map(_part_of, report.loaded))
    reset = (name if _part_of(name) in begun else _part_of(name) for name in report.reset)
    if layers := _layers(list(reset)):
        log.info(f"Reset, to be trained from their initial values: {some(layers, 8)}")
    if report.kept_classes:
        log.info(f"In those layers, these classes keep their rows: {some(report.kept_classes)}")
    if report.unused:
        log.info(f"Unused in the file: {some(_layers(report.unused))}")
