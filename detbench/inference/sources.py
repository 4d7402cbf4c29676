"""Lists the images in what a user passes: files, folders, PIL images and arrays."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from detbench.console import log
from detbench.data.images.decode import to_8_bits
from detbench.data.images.resize import Pixels
from detbench.errors import InputError, some
from detbench.files import missing_file

Source = str | os.PathLike[str] | NDArray[np.uint8] | Image.Image

_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".jfif", ".ppm", ".gif"}

_UNREADABLE = {".heic", ".heif", ".avif", ".jxl", ".dng", ".dcm"}


def list_images(source: Any) -> Iterator[str | Pixels]:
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
            yield from list_images(inner)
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
