"""Saves a detector for use elsewhere: as ONNX, which proves itself first, or as safetensors."""

import json
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detbench.config.node import Config
from detbench.console import log
from detbench.data import rle
from detbench.data.images.resize import Pixels, Size, resize
from detbench.errors import DetbenchError, InputError, first_line
from detbench.files import atomic_write
from detbench.inference.build import build_pipeline
from detbench.inference.pipeline import InferencePipeline, Instance
from detbench.modeling.detector import GeneralizedRCNN


def export_onnx(cfg: Config, model: GeneralizedRCNN, classes: list[str], path: Path) -> None:
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError('ONNX needs an extra. In detbench\'s folder, run pip install ".[onnx]".')
    obstacles = {
        "deformable convolutions, which torch cannot write as valid ONNX": any(
            cfg.MODEL.RESNETS.STAGE_WITH_DCN
        ),
        "keypoints; --set MODEL.KEYPOINT_ON False exports the rest": cfg.MODEL.KEYPOINT_ON,
        "test-time augmentation; add --set TEST.BBOX_AUG.ENABLED False": cfg.TEST.BBOX_AUG.ENABLED,
    }
    if found := next((name for name, present in obstacles.items() if present), None):
        raise InputError(
            f"The ONNX export does not cover {found}. A .safetensors file takes any model."
        )
    from detbench.inference.export.onnx_graph import build_graph

    detector = build_pipeline(cfg, model.requires_grad_(False), torch.float32)
    log.info("Tracing the model, which takes a minute or so")
    try:
        graph = build_graph(detector)
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            f"torch cannot express this model in ONNX: {first_line(error.__cause__ or error)}. "
            "If a plug-in's layer is the cause, write it in plain tensor operations."
        ) from error
    graph.metadata_props.add(key="classes", value=json.dumps(classes))
    content = graph.SerializeToString()
    _prove(content, detector)
    with atomic_write(path) as file:
        file.write(content)


def _prove(content: bytes, detector: InferencePipeline) -> None:
    """Compare onnxruntime with torch: on a wide image, a tall one to be halved, and a blank."""
    import onnxruntime

    def run(image: Pixels, min_score: float) -> list[Any]:
        options, value = onnxruntime.SessionOptions(), np.array(min_score, np.float32)
        override = onnxruntime.OrtValue.ortvalue_from_numpy(value)
        options.add_initializer("min_score", override)
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        return session.run(None, {"image": image})

    # A trained model finds nothing in blotches, so its faintest detections are compared.
    detector.model.postprocessor = replace(detector.model.postprocessor, min_score=0)
    short, long = detector.resizer.size((3000, 4000))
    images = {
        "a wide image": _blotches((short, long)),
        "a tall image": _blotches((2 * long, 2 * short)),
        "a blank image": np.zeros((short, short, 3), np.uint8),
    }
    for name, image in images.items():
        expected = detector(detector.resizer([image]))[0][:10]
        found = run(image, 0.9 * min((x.score for x in expected), default=1))
        # Rounding decides between near ties, and on a blank image all are ties.
        alike = sum(_is_among(x, found, anywhere=not image.any()) for x in expected)
        if alike < 0.7 * len(expected):
            raise DetbenchError(
                f"The ONNX model is not saved: on {name}, only {alike} of torch's best "
                f"{len(expected)} detections are among its own. Upgrade onnxscript and onnxruntime."
            )
    if any(map(len, run(images["a blank image"], 1))):
        raise DetbenchError("The ONNX model is not saved: it ignores the score threshold.")
    log.info(f"onnxruntime agrees with torch on {', '.join(images)}")


def _is_among(wanted: Instance, outputs: list[Any], *, anywhere: bool) -> bool:
    boxes, scores, labels, *masks = outputs
    same = (labels == wanted.label) & (np.abs(scores - wanted.score) <= 1e-3)
    if anywhere:
        return bool(same.any())
    x, y, width, height = wanted.bbox
    same &= np.abs(boxes - [x, y, x + width, y + height]).max(1) <= 0.1
    if wanted.segmentation is None:
        return bool(same.any())
    mask = rle.decode(wanted.segmentation)
    return any((own != mask).sum() <= 4 + 0.02 * mask.sum() for own in masks[0][same])


def _blotches(size: Size) -> Pixels:
    coarse = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    return resize(coarse, size) // 64 * np.uint8(85)
