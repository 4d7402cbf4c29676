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
_UNREADABLE_SUFFIXES = {".heic", ".heif", ".avif", ".jxl", ".dng", ".dcm"}


def list_images(source: Any) -> Iterator[str | Pixels]:
    """Yield each image's path or pixels. A folder gives all images in and below it."""
    if isinstance(source, Image.Image):
        yield from _rgb_images(_pil_to_array(source))
    elif isinstance(source, str | os.PathLike):
        yield from _image_files(os.fspath(source))
    elif hasattr(source, "shape"):  # an array or a tensor
        yield from _rgb_images(np.asarray(source).copy())
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        for item in source:
            yield from list_images(item)
    else:
        raise InputError(f"A {type(source).__name__} is no image. Give a path or an RGB array.")


def _pil_to_array(image: Image.Image) -> NDArray[Any]:
    """Return a PIL image's pixels in 8 bits, turned upright as its EXIF data says."""
    upright = ImageOps.exif_transpose(image)
    # Pillow's integer and float modes have over 8 bits, which its conversion to RGB would clip.
    is_high_depth = image.mode.startswith(("I", "F"))
    if not is_high_depth:
        upright = upright.convert("RGB")
    return to_8_bits(np.array(upright), "An image", [])


def _image_files(path: str) -> list[str]:
    """Return a file itself, or a folder's images. Each result starts with the path as given."""
    path = os.path.expanduser(path)
    if not os.path.exists(path):
        raise missing_file(Path(path), "image or folder")
    if not os.path.isdir(path):
        return [path]
    files = _visible_files(path)
    skipped = [file for file in files if file.suffix.lower() in _UNREADABLE_SUFFIXES]
    if skipped:
        log.warning(f"{len(skipped)} images in {path} are skipped: {some(skipped)}. Convert them.")
    images = [file for file in files if file.suffix.lower() in _SUFFIXES]
    if not images:
        raise InputError(f"The folder {path} has no images ({', '.join(sorted(_SUFFIXES))}).")
    return [os.path.join(path, image) for image in images]


def _visible_files(folder: str) -> list[Path]:
    """List the files in and below a folder, sorted and relative to it, without hidden ones."""
    files = []
    for parent, _, names in os.walk(folder, followlinks=True):
        for name in names:
            file = Path(parent, name).relative_to(folder)
            if not any(part.startswith(".") for part in file.parts):
                files.append(file)
    return sorted(files)


def _rgb_images(array: NDArray[Any]) -> list[Pixels]:
    """Convert a grey, RGB or RGBA image, or a [B, H, W, C] batch of them, to RGB images."""
    batch = array if array.ndim == 4 else np.atleast_3d(array)[None]
    channels = batch.shape[3]
    if (
        array.dtype != np.uint8
        or array.ndim not in (2, 3, 4)
        or channels not in (1, 3, 4)
        or array.size == 0
    ):
        raise InputError(
            f"An image array must be [H, W, 3] uint8 RGB, or grey or RGBA, but this one is "
            f"{list(array.shape)} {array.dtype}. Put the channels last, and scale to 0-255."
        )
    if channels == 1:
        return list(batch.repeat(3, axis=-1))
    return list(batch[..., :3])
