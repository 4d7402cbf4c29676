"""Adapts a detector's predictors to a model with other classes or keypoints.

The functions here return tensors that have the model's shapes, to be loaded in place of the file's.
"""

from torch import Tensor

from detbench.weights.record import KEYPOINTS, RETINA_TOWER, Weights, class_count

# These layers have one block of output rows for each label, the background's first.
_RCNN_LAYERS = ("predictor.cls_score.", "predictor.bbox_pred.", "predictor.mask_fcn_logits.")
# This one has a row for each label but the background, repeated for each anchor of a cell.
_RETINANET_LAYERS = ("rpn.head.cls_logits.",)
_KEYPOINT_PREDICTOR = "roi_heads.keypoint.predictor."


def reset_keypoint_predictor(
    model_state: dict[str, Tensor], file_state: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Return the model's own keypoint predictor if the file's has another number of keypoints."""
    if KEYPOINTS not in model_state or KEYPOINTS not in file_state:
        return {}
    if len(file_state[KEYPOINTS]) == len(model_state[KEYPOINTS]):
        return {}
    return {
        name: tensor.cpu()
        for name, tensor in model_state.items()
        if name.startswith(_KEYPOINT_PREDICTOR)
    }


def adapt_class_rows(
    model_state: dict[str, Tensor],
    file_state: dict[str, Tensor],
    weights: Weights,
    classes: list[str] | None,
) -> tuple[dict[str, Tensor], list[str]]:
    """Rebuild the per-class layers if the model's classes are not the file's.

    A class that the file has under the same name gets the file's rows. The others keep the
    model's initial rows.

    Returns:
        The rebuilt tensors, and the names of the classes that got the file's rows.
    """
    file_count = weights.class_count
    model_count = class_count(model_state)
    if file_count is None or model_count is None:
        return {}, []
    names_agree = classes is None or weights.classes is None or classes == weights.classes
    if file_count == model_count and names_agree:
        return {}, []

    is_retinanet = RETINA_TOWER in model_state
    layers = _RETINANET_LAYERS if is_retinanet else _RCNN_LAYERS
    first_label = 1 if is_retinanet else 0
    file_labels = {name: label for label, name in enumerate(weights.classes or [], 1)}
    kept_classes = [name for name in classes or [] if name in file_labels]
    # For each block of the model's rows that is copied, the block of the file's that it comes from.
    source_blocks = {
        label - first_label: file_labels[name] - first_label
        for label, name in enumerate(classes or [], 1)
        if name in file_labels
    }
    if kept_classes and not is_retinanet:
        source_blocks[0] = 0  # the background

    rebuilt: dict[str, Tensor] = {}
    for name, initial in model_state.items():
        if name not in file_state or not any(layer in name for layer in layers):
            continue
        tensor = _copy_blocks(
            file_state[name],
            initial,
            source_blocks,
            file_blocks=file_count + 1 - first_label,
            model_blocks=model_count + 1 - first_label,
            rows_per_block=4 if "bbox_pred" in name else 1,
        )
        if tensor is not None:
            rebuilt[name] = tensor
    return rebuilt, kept_classes


def _copy_blocks(
    trained: Tensor,
    initial: Tensor,
    source_blocks: dict[int, int],
    *,
    file_blocks: int,
    model_blocks: int,
    rows_per_block: int,
) -> Tensor | None:
    """Return a copy of `initial` in which some blocks of rows come from `trained`.

    The first axis of each is [repeats, blocks, rows per block], flattened. Returns None if the two
    differ in more than their number of blocks, or have no block per class, as with class-agnostic
    box regression.
    """
    same_repeats = len(trained) * model_blocks == len(initial) * file_blocks
    if not same_repeats or len(trained) % (file_blocks * rows_per_block):
        return None
    if trained.shape[1:] != initial.shape[1:]:
        return None
    result = initial.cpu().clone()
    source = trained.unflatten(0, (-1, file_blocks, rows_per_block))
    target = result.unflatten(0, (-1, model_blocks, rows_per_block))
    for model_block, file_block in source_blocks.items():
        target[:, model_block] = source[:, file_block]
    return result
