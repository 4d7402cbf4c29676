"""The weight formats that detbench reads, with one module for each library.

To add a format:

1. Write a function `(file: WeightFile) -> Weights | None` in its library's module. It recognises
   its files by their content, and returns None for all others.
2. In that function, give the tensors detbench's names with `keymap.rename`, and say in the
   `Weights` which preprocessing they expect. `transformers.py` is the shortest example. For a
   whole Faster or Mask R-CNN, `fpn_detector.add_heads` does part of the work.
3. List the function in `FORMATS`, ahead of any that would also accept its files.
"""

from detbench.weights.formats import (
    caffe2,
    detectron2,
    maskrcnn_benchmark,
    native,
    torchvision,
    transformers,
)
from detbench.weights.formats.base import WeightFormat

# The first format that accepts a file reads it. Detectors come before backbones, because a
# backbone's reader also accepts a detector that contains that backbone.
FORMATS: tuple[WeightFormat, ...] = (
    native.read_checkpoint,
    caffe2.read,
    native.read_state_dict,
    maskrcnn_benchmark.read,
    torchvision.read_detector,
    detectron2.read_detector,
    torchvision.read_resnet,
    transformers.read_resnet,
    detectron2.read_resnet,
)
