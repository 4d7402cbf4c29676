"""Copies weights into a model. Anything that would leave it silently half random is an error."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from detbench.console import log
from detbench.errors import InputError, some
from detbench.weights.norm_state import adapt_norms
from detbench.weights.record import BODY, Weights

# A file may lack any of these but the first. One that it has must be whole.
_PARTS = (BODY, "backbone.fpn.", "rpn.", "roi_heads.box.", "roi_heads.mask.")
# Layers with one block of output rows for each class, background first.
_PER_CLASS = ("predictor.cls_score.", "predictor.bbox_pred.", "predictor.mask_fcn_logits.")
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
    state = model.state_dict()
    tensors, optional = adapt_norms(model, weights, check=check)
    optional |= {name for name in state if name.startswith(_ANCHORS) or ".context." in name}
    report = LoadReport(unused=list(weights.unused))
    _move_class_rows(state, tensors, weights, classes, report)
    for part in _PARTS:
        ours, theirs = (
            {k: x for k, x in side.items() if k.startswith(part)} for side in (state, tensors)
        )
        if ours and (theirs or part == BODY):
            _check_fit(weights, part, ours, theirs, optional)
    report.unused += [name for name in tensors if name not in state]
    report.loaded = [name for name in state if name in tensors and name not in report.reset]
    report.reset += [
        name for name in state if name not in tensors and not name.startswith(_ANCHORS)
    ]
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
    model.load_state_dict({name: tensors.get(name, x) for name, x in state.items()})
    _log(weights, report)
    return report


def _move_class_rows(
    state: dict[str, Tensor],
    tensors: dict[str, Tensor],
    weights: Weights,
    classes: list[str] | None,
    report: LoadReport,
) -> None:
    """Where the classes differ, keep the model's own rows except for classes of the same name."""
    score = "roi_heads.box.predictor.cls_score.bias"
    if score not in tensors or score not in state:
        return
    old_count, new_count = len(tensors[score]), len(state[score])
    if old_count == new_count and (
        None in (classes, weights.classes) or classes == weights.classes
    ):
        return
    old_label = {name: label for label, name in enumerate(weights.classes or [], 1)}
    moves = {
        label: old_label[name] for label, name in enumerate(classes or [], 1) if name in old_label
    }
    report.kept_classes = [name for name in classes or [] if name in old_label]
    for name in [x for x in state if x in tensors and any(layer in x for layer in _PER_CLASS)]:
        old, new, rows = tensors[name], state[name].cpu().clone(), 4 if "bbox_pred" in name else 1
        fits = (len(old), len(new)) == (rows * old_count, rows * new_count)
        if fits and old.shape[1:] == new.shape[1:]:
            for target, origin in ({0: 0} | moves if moves else {}).items():
                new.unflatten(0, (-1, rows))[target] = old.unflatten(0, (-1, rows))[origin]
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
    if part == BODY and _depth(theirs) != _depth(ours) and _depth(theirs) in (18, 34, 50, 101, 152):
        fix = (
            f"The file is a ResNet-{_depth(theirs)} and the model a ResNet-{_depth(ours)}: set "
            f"MODEL.BACKBONE.CONV_BODY R-{_depth(theirs)}-FPN, or use other weights."
        )
    raise InputError(
        f"The weights {weights.source} ({weights.format}) do not fit the model: "
        f"{'; '.join(faults)}. {fix}"
    )


def _depth(body: dict[str, Tensor]) -> int:
    return 1 + sum(name.endswith(("conv1.weight", "conv2.weight", "conv3.weight")) for name in body)


def _layers(names: list[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))


def _log(weights: Weights, report: LoadReport) -> None:
    log.info(f"Loaded {len(report.loaded)} tensors from {weights.source} ({weights.format})")
    new = [part for part in _PARTS if not any(name.startswith(part) for name in report.loaded)]
    reset = (next((x for x in new if name.startswith(x)), name) for name in report.reset)
    if layers := _layers(list(reset)):
        log.info(f"Reset, to be trained from their initial values: {some(layers, 8)}")
    if report.kept_classes:
        log.info(f"In those layers, these classes keep their rows: {some(report.kept_classes)}")
    if report.unused:
        log.info(f"Unused in the file: {some(_layers(report.unused))}")
