"""Gets grey or RGB samples out of Pillow's images, and scales those of 16 bits to 8."""

import sys
from collections.abc import Callable

import cv2
import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile

from detbench.data.images.header import Samples, Unsupported
from detbench.data.images.resize import Pixels

UNSET_DEPTH = 0
FULL_DEPTH = 16
_USUAL_DEPTHS = (8, 12, FULL_DEPTH)

# One sample in so many may be a hot pixel. A small image may have a few, but not one in a hundred.
_SAMPLES_PER_HOT_PIXEL = 10_000
_MIN_SAMPLES_PER_HOT_PIXEL = 100
_FEW_HOT_PIXELS = 16

_UNSUPPORTED_MODES = {"I": "32-bit or signed", "F": "floating-point"}


def pixel_type_error(pixel_type: str) -> Unsupported:
    return Unsupported(f"has {pixel_type} pixels. Convert it to 8 or 16 unsigned bits.")


def check_mode(image: Image.Image) -> None:
    """Refuse pixels that have no range from black to white."""
    if image.mode in _UNSUPPORTED_MODES and not has_16_bits(image):
        raise pixel_type_error(_UNSUPPORTED_MODES[image.mode])


def has_16_bits(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def samples_of(image: Image.Image) -> Samples:
    """Decode an image, and drop its transparency."""
    check_mode(image)
    if has_16_bits(image):
        return np.asarray(image).astype(np.uint16, copy=False)
    if image.mode == "CMYK" and image.format in ("JPEG", "MPO"):
        return _rgb_of_cmyk_jpeg(np.asarray(image))
    if image.mode == "La":
        image = image.convert("LA")
    elif image.mode in ("P", "RGBa") and image.has_transparency_data:
        image = image.convert("RGBA")
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    return np.asarray(image)


def _rgb_of_cmyk_jpeg(inks: Samples) -> Samples:
    """Round as OpenCV does, so that models see the pixels that they were trained on."""
    light = 255 - inks[..., 3:].astype(np.uint16)
    return (light - (inks[..., :3] * light >> 8)).astype(np.uint8)


def colour_of_16_bits(reopen: Callable[[], ImageFile]) -> Samples:
    """Decode 16-bit colour. Pillow keeps the high bytes, so a second pass swaps the byte order."""
    image = reopen()
    channels, order = raw_mode(image).split(";16")
    is_big_endian = order == "B" or (order == "N" and sys.byteorder == "big")
    swapped = f"{channels};16L" if is_big_endian else f"{channels};16B"
    samples = np.asarray(image)[..., :3].astype(np.uint16)
    samples <<= 8
    samples |= np.asarray(with_raw_mode(reopen(), swapped))[..., :3]
    return samples


def raw_mode(image: ImageFile) -> str:
    """Return Pillow's name for how the samples are stored. Ask before the image is loaded."""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def with_raw_mode(image: ImageFile, mode: str) -> ImageFile:
    """Make Pillow take an image's samples as stored in another way."""
    image.tile = [
        tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
        for tile in image.tile
    ]
    return image


def used_depth(samples: Samples) -> int:
    """Return the least of the usual bit depths that holds all samples but a few hot pixels."""
    few = min(_FEW_HOT_PIXELS, samples.size // _MIN_SAMPLES_PER_HOT_PIXEL)
    max_hot = max(few, samples.size // _SAMPLES_PER_HOT_PIXEL)
    return next(bits for bits in _USUAL_DEPTHS if np.count_nonzero(samples >= 2**bits) <= max_hot)


def to_pixels(samples: Samples, bit_depth: int) -> Pixels:
    """Return 8-bit RGB. Samples of 16 bits are white from `2**bit_depth - 1` upwards."""
    if samples.dtype == np.uint16:
        levels = samples >> (bit_depth - 8)
        samples = np.minimum(levels, 255, out=levels).astype(np.uint8)
    if samples.ndim == 2:
        return np.asarray(cv2.cvtColor(samples, cv2.COLOR_GRAY2RGB), np.uint8)
    return np.ascontiguousarray(samples)
