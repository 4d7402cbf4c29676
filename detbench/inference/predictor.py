"""`Predictor`: from a checkpoint alone to the objects in files, folders and arrays."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from detbench.console import log
from detbench.data import rle
from detbench.data.images import Pixels, examine_image, read_image, to_8_bits
from detbench.errors import InputError, some
from detbench.files import missing_file
from detbench.inference.build import build_inference
from detbench.inference.detect import Instance
from detbench.inference.loading import load_standalone
from detbench.modeling.packing import pack_weights
from detbench.report.drawing import draw
from detbench.runtime.device import choose_device

Source = str | os.PathLike[str] | NDArray[np.uint8] | Image.Image
_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".jfif", ".ppm", ".gif"}
_UNREADABLE = {".heic", ".heif", ".avif", ".jxl", ".dng", ".dcm"}


@dataclass(frozen=True, eq=False)
class Prediction:
    """The D objects in one image, best first, in that image's pixels."""

    file: str | None  # the path as given; None for an array
    size: tuple[int, int]  # height, width
    names: list[str]  # of each object's class
    _instances: list[Instance] = field(repr=False)
    _pixels: Pixels | None = field(repr=False)  # A file is read again when it is drawn.

    def __len__(self) -> int:
        return len(self._instances)

    @property
    def boxes(self) -> NDArray[np.float32]:
        """[D, 4] x1, y1, x2, y2."""
        xywh = np.array([x.bbox for x in self._instances], np.float32).reshape(-1, 4)
        return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])

    @property
    def scores(self) -> NDArray[np.float32]:
        return np.array([x.score for x in self._instances], np.float32)

    @property
    def labels(self) -> NDArray[np.int64]:
        """[D] from 1: label n is `Predictor.classes[n - 1]`."""
        return np.array([x.label for x in self._instances], np.int64)

    @property
    def masks(self) -> NDArray[np.bool_]:
        """[D, H, W], decoded at each use. A model without masks gives none."""
        masks = [rle.decode(x.segmentation) for x in self._instances if x.segmentation]
        return np.array(masks, bool).reshape(-1, *self.size)

    @property
    def extras(self) -> dict[str, NDArray[Any]]:
        """`keypoints` as [D, K, 3] x, y and 1, and what plug-ins' heads say. Empty if D is 0."""
        names = self._instances[0].extras if self._instances else ()
        arrays = {name: np.array([x.extras[name] for x in self._instances]) for name in names}
        return {k: x.reshape(len(x), -1, 3) if k == "keypoints" else x for k, x in arrays.items()}

    def to_json(self) -> list[dict[str, Any]]:
        """Return this image's rows of `predictions.json`."""
        return [
            {"file": self.file, "category_name": name, "score": x.score, "bbox": x.bbox}
            | {"segmentation": x.segmentation, **x.extras}
            for name, x in zip(self.names, self._instances, strict=True)
        ]

    def draw(self) -> Image.Image:
        """Return the image with masks, boxes, names and scores on it."""
        pixels = read_image(Path(self.file or "")) if self._pixels is None else self._pixels
        pairs = zip(self.names, self._instances, strict=True)
        return draw(pixels, [instance.mark(name) for name, instance in pairs])


class Predictor:
    """Finds objects with a trained model.

    Args:
        checkpoint: a file that training or `detbench export` wrote, or a run's folder.
        threshold: keep the objects that score at least this.
        config: needed only for a checkpoint that holds none, such as maskrcnn-benchmark's.
        overrides: config keys to change, as for `load_config`; `MODEL.DEVICE`, for one.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        *,
        threshold: float = 0.5,
        config: str | os.PathLike[str] | None = None,
        overrides: Iterable[Any] | Mapping[str, Any] = (),
    ) -> None:
        cfg, model, self.classes = load_standalone(checkpoint, config, overrides, threshold)
        model.to(choose_device(cfg.MODEL.DEVICE))
        pack_weights(model)
        self._detector = build_inference(cfg, model)

    def __call__(self, *sources: Source | Iterable[Source]) -> list[Prediction]:
        """Predict on files, folders, PIL images and [H, W, 3] uint8 RGB arrays: one result each."""
        return [self._predict(source) for source in expand(sources)]

    def _predict(self, source: str | Pixels) -> Prediction:
        if isinstance(source, str):
            examine_image(Path(source), None, decode=False)
            file, pixels = source, read_image(Path(source))
        else:
            file, pixels = None, source
        (found,) = self._detector(self._detector.resizer([pixels]))
        found = [x for x in found if x.label <= len(self.classes)]
        names, size = [self.classes[x.label - 1] for x in found], pixels.shape[:2]
        return Prediction(file, size, names, found, None if file else pixels)


def expand(source: Any) -> Iterator[str | Pixels]:
    """Yield each image's path or pixels. A folder gives all images in and below it."""
    if isinstance(source, Image.Image):
        image, deep = ImageOps.exif_transpose(source), source.mode.startswith(("I", "F"))
        pixels = np.array(image if deep else image.convert("RGB"))
        yield from _arrays(to_8_bits(pixels, "An image", []))
    elif isinstance(source, str | os.PathLike):
        yield from _files(os.fspath(source))
    elif hasattr(source, "shape"):
        yield from _arrays(np.asarray(source).copy())
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        for inner in source:
            yield from expand(inner)
    else:
        raise InputError(f"A {type(source).__name__} is no image. Give a path or an RGB array.")


def _files(given: str) -> list[str]:
    given = os.path.expanduser(given)
    if not os.path.exists(given):
        raise missing_file(Path(given), "image or folder")
    if not os.path.isdir(given):
        return [given]
    paths = (Path(x, name) for x, _, names in os.walk(given, followlinks=True) for name in names)
    inner = sorted(x.relative_to(given) for x in paths)
    shown = [x for x in inner if not any(part.startswith(".") for part in x.parts)]
    if others := [x for x in shown if x.suffix.lower() in _UNREADABLE]:
        log.warning(f"{len(others)} images in {given} are skipped: {some(others)}. Convert them.")
    if images := [x for x in shown if x.suffix.lower() in _SUFFIXES]:
        return [os.path.join(given, x) for x in images]
    raise InputError(f"The folder {given} has no images ({', '.join(sorted(_SUFFIXES))}).")


def _arrays(array: NDArray[Any]) -> list[Pixels]:
    images = array if array.ndim == 4 else np.atleast_3d(array)[None]
    if (
        array.dtype != np.uint8
        or array.ndim not in (2, 3, 4)
        or images.shape[3] not in (1, 3, 4)
        or not array.size
    ):
        raise InputError(
            f"An image array must be [H, W, 3] uint8 RGB, or grey or RGBA, but this one is "
            f"{list(array.shape)} {array.dtype}. Put the channels last, and scale to 0-255."
        )
    return list(images.repeat(3, -1) if images.shape[3] == 1 else images[..., :3])
