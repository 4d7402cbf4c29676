"""Builds a detector's ONNX graph, for an image of any size.

torch exports the network. Resizing and pasting are written in ONNX itself, since sizes that are
computed from the input are beyond torch's tracer, and pasting needs a loop to bound its memory.
"""

import logging
import warnings
from typing import Any

import onnx
import onnx.compose
import onnx.parser
import torch
from torch import Tensor, nn

from detbench.inference.pipeline import InferencePipeline
from detbench.ops.masks import paste_weights, paste_windows
from detbench.ops.modes import PORTABLE
from detbench.structures import Detections

_OPSET, _IR = 18, 10
_HEADER = f'<ir_version: {_IR}, opset_import: ["" : {_OPSET}]>'

# `resized_size`, then Pillow's filter, then `padded_size`.
_RESIZE = """
resize (uint8[height, width, 3] image) => (
    uint8[?, ?, 3] canvas, int64[2] size, int64[2] original, uint8[?, ?, 3] pixels, float least
) <
    double short = {{{short}}}, double longest = {{{longest}}}, int64 multiple = {{{multiple}}},
    float min_score = {{{min_score:.9e}}}, double one = {{1}}, int64[1] batch = {{0}},
    int64[2] axes = {{0, 1}}, int64[2] none = {{0, 0}}, int64[2] planes = {{1, 3}}
> {{
    least = Identity(min_score)
    pixels = Identity(image)
    original = Shape<end = 2>(image)
    sides = Cast<to = 11>(original)
    low = ReduceMin<keepdims = 0>(sides)
    high = ReduceMax<keepdims = 0>(sides)
    limit_area = Mul(longest, low)
    limit_exact = Div(limit_area, high)
    limit = Round(limit_exact)
    new_low = Min(short, limit)
    stretched = Mul(new_low, sides)
    exact = Div(stretched, low)
    whole = Floor(exact)
    sliver = Less(new_low, one)
    is_long = Greater(sides, low)
    thin = Where(is_long, longest, one)
    chosen = Where(sliver, thin, whole)
    size = Cast<to = 7>(chosen)
    first = Transpose<perm = [2, 0, 1]>(image)
    stacked = Unsqueeze(first, batch)
    shape = Concat<axis = 0>(planes, size)
    resized = Resize<mode = "linear", antialias = 1, exclude_outside = 1>(stacked, , , shape)
    single = Squeeze(resized, batch)
    last = Transpose<perm = [1, 2, 0]>(single)
    negative = Neg(size)
    spare = Mod(negative, multiple)
    pads = Concat<axis = 0>(none, spare)
    canvas = Pad(last, pads, , axes)
}}"""

# The last mask is the blank one that `_Network` appends.
_PASTE = """
paste (float[?, ?, ?] rows, float[?, ?, ?] columns) => (bool[objects, height, width] masks)
<int64[1] first = {{0}}, int64[1] blank = {{-1}}>
{{
    pasted = Scan<body = one (float[?, ?] a, float[?, ?] b) => (bool[?, ?] mask) {{
        threshold = Constant<value = float {{{threshold:.9e}}}>()
        probabilities = MatMul(a, b)
        mask = Greater(probabilities, threshold)
    }}, num_scan_inputs = 2>(rows, columns)
    masks = Slice(pasted, first, blank)
}}"""


class _Network(nn.Module):
    def __init__(self, detector: InferencePipeline) -> None:
        super().__init__()
        self.model = detector.model

    def forward(
        self, canvas: Tensor, size: Tensor, original: Tensor, pixels: Tensor, least: Tensor
    ) -> Any:
        model, pyramid = self.model, self.model.features(canvas[None], size[None])
        found = model.postprocessor(model.candidates(pyramid, size[None], least, PORTABLE), 1)
        outputs = model.geometry.rescale(found.boxes, size, original), found.scores, found.labels
        if "mask" not in model.heads:
            return outputs
        # Runtimes stumble over empty tensors, so a blank detection goes along until the end.
        padded = (torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in found[:4])
        found = model.predict_heads(pyramid, Detections._make([*padded, {}]), PORTABLE)
        masks, cells = found.extras["masks"], found.extras["masks"].shape[-1]
        boxes = model.geometry.rescale(found.boxes, size, original)
        windows = paste_windows(boxes, cells, model.geometry)
        along_x, along_y = (
            paste_weights(windows, torch.arange(pixels.shape[1 - axis])[None], cells, axis=axis)
            for axis in (0, 1)
        )
        return *outputs, along_y @ masks, along_x.mT


def build_graph(detector: InferencePipeline) -> onnx.ModelProto:
    resizer, masks = detector.resizer, "mask" in detector.model.heads
    start = _parse(
        _RESIZE,
        short=resizer.short_side,
        longest=resizer.longest_side,
        multiple=max(resizer.multiple, 1),
        min_score=detector.model.postprocessor.min_score,
    )
    graph = _join(start, _export(detector, masks))
    if masks:
        graph = _join(graph, _parse(_PASTE, threshold=detector.mask_threshold))
    for output in graph.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "objects"
    return graph


def _export(detector: InferencePipeline, masks: bool) -> onnx.ModelProto:
    any_size = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    canvas, pixels = (torch.zeros(*x, 3, dtype=torch.uint8) for x in ((256, 320), (250, 300)))
    logging.disable(logging.WARNING)  # The exporter warns of much that no user can act on.
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Network(detector).eval(),
                (
                    canvas,
                    torch.tensor([250, 300]),
                    torch.tensor([250, 300]),
                    pixels,
                    torch.zeros(()),
                ),
                input_names=["canvas", "size", "original", "pixels", "least"],
                output_names=["boxes", "scores", "labels", *["rows", "columns"] * masks],
                dynamic_shapes=(any_size, None, None, any_size, None),
                opset_version=_OPSET,
                verbose=False,
            )
    finally:
        logging.disable(logging.NOTSET)
    assert program is not None
    graph = program.model_proto
    graph.ir_version = _IR
    for node in graph.graph.node:
        del node.metadata_props[:]  # Stack traces, with this machine's paths
    return graph


def _parse(text: str, **values: float) -> onnx.ModelProto:
    return onnx.parser.parse_model(_HEADER + text.format(**values))


def _join(first: onnx.ModelProto, second: onnx.ModelProto) -> onnx.ModelProto:
    """Feed the second graph's inputs from the first's outputs of the same names."""
    prefix = f"{second.graph.name}/"
    links = [(x.name, prefix + x.name) for x in second.graph.input]
    second = onnx.compose.add_prefix(second, prefix, rename_outputs=False)
    return onnx.compose.merge_models(first, second, links)
