"""Checks that an exported graph detects in onnxruntime what the model detects in torch."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detbench.console import log
from detbench.data import rle
from detbench.data.images.resize import Pixels, Size, resize
from detbench.errors import DetbenchError
from detbench.inference.pipeline import InferencePipeline, Instance

_PHOTO_SIZE = (3000, 4000)  # The trial images are sized as the model would resize such a photo.
_DETECTIONS_COMPARED = 10
_MIN_MATCHED_SHARE = 0.7  # Rounding decides between near ties, so a few detections may differ.
_THRESHOLD_MARGIN = 0.9  # The graph's threshold is this share of the lowest score compared.
_SCORE_TOLERANCE = 1e-3
_BOX_TOLERANCE = 0.1  # in pixels
# Two masks may differ in a few pixels, plus a share of their area.
_MASK_TOLERANCE_PIXELS = 4
_MASK_TOLERANCE_SHARE = 0.02
_KEYPOINT_TOLERANCE = 3.0  # in pixels: a peak may move by one, in an image that was halved

_Outputs = dict[str, NDArray[Any]]  # by name


def check_against_torch(graph: bytes, pipeline: InferencePipeline) -> None:
    """Raise unless a serialized graph agrees with the pipeline on three trial images.

    They are a wide image, a tall one that must be halved, and a blank one. A trained model finds
    nothing in them, so its score threshold is set to 0, and is left there.
    """
    pipeline.model.postprocessor = replace(pipeline.model.postprocessor, min_score=0)
    short_side, long_side = pipeline.resizer.size(_PHOTO_SIZE)
    blank = np.zeros((short_side, short_side, 3), np.uint8)
    images = {
        "a wide image": _blotches((short_side, long_side)),
        "a tall image": _blotches((2 * long_side, 2 * short_side)),
        "a blank image": blank,
    }
    for description, image in images.items():
        _compare_detections(graph, pipeline, image, description)
    if any(len(output) > 0 for output in _run_graph(graph, blank, min_score=1).values()):
        raise DetbenchError("The ONNX model is not saved: it ignores the score threshold.")
    log.info(f"onnxruntime agrees with torch on {', '.join(images)}")


def _compare_detections(
    graph: bytes, pipeline: InferencePipeline, image: Pixels, description: str
) -> None:
    """Raise unless most of torch's best detections in an image are among the graph's."""
    (instances,) = pipeline(pipeline.resizer([image]))
    expected = instances[:_DETECTIONS_COMPARED]
    lowest_score = min((instance.score for instance in expected), default=1)
    outputs = _run_graph(graph, image, min_score=_THRESHOLD_MARGIN * lowest_score)
    is_blank = not image.any()  # Then all positions tie, and rounding picks among them.
    matched = sum(_has_match(instance, outputs, ignore_position=is_blank) for instance in expected)
    if matched < _MIN_MATCHED_SHARE * len(expected):
        raise DetbenchError(
            f"The ONNX model is not saved: on {description}, only {matched} of torch's best "
            f"{len(expected)} detections are among its own. Upgrade onnxscript and onnxruntime."
        )


def _run_graph(graph: bytes, image: Pixels, *, min_score: float) -> _Outputs:
    """Run the graph with its score threshold overridden."""
    import onnxruntime

    # onnxruntime borrows this memory, so both variables must outlive the session.
    threshold = np.array(min_score, np.float32)
    initializer = onnxruntime.OrtValue.ortvalue_from_numpy(threshold)
    options = onnxruntime.SessionOptions()
    options.add_initializer("min_score", initializer)
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {"image": image}), strict=True))


def _has_match(expected: Instance, outputs: _Outputs, *, ignore_position: bool) -> bool:
    """Return whether one of the graph's detections equals `expected`, within the tolerances."""
    matches = outputs["labels"] == expected.label
    matches &= np.abs(outputs["scores"] - expected.score) <= _SCORE_TOLERANCE
    if ignore_position:
        return bool(matches.any())
    x, y, width, height = expected.bbox
    box_errors = np.abs(outputs["boxes"] - [x, y, x + width, y + height]).max(axis=1)
    matches &= box_errors <= _BOX_TOLERANCE
    if "keypoints" in expected.extras:
        keypoints = np.reshape(expected.extras["keypoints"], (-1, 3))
        is_close = np.abs(outputs["keypoints"] - keypoints).max(axis=2) <= _KEYPOINT_TOLERANCE
        matches &= is_close.mean(axis=1) >= _MIN_MATCHED_SHARE
    if expected.segmentation is None:
        return bool(matches.any())
    expected_mask = rle.decode(expected.segmentation)
    tolerance = _MASK_TOLERANCE_PIXELS + _MASK_TOLERANCE_SHARE * expected_mask.sum()
    return any((mask != expected_mask).sum() <= tolerance for mask in outputs["masks"][matches])


def _blotches(size: Size) -> Pixels:
    """Make an image of random patches with sharp edges: each channel is 0, 85, 170 or 255."""
    coarse = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    return resize(coarse, size) // 64 * np.uint8(85)
