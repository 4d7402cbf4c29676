"""Tells a file's format by its content, and reads the formats that have no module of their own."""

import math
from functools import partial
from typing import IO

from PIL import Image
from PIL.ImageFile import ImageFile

from detbench.data.images import jpeg, png, tiff
from detbench.data.images.header import Damaged, Header, Samples, Unsupported, ends_with, file_size
from detbench.data.images.samples import (
    check_mode,
    colour_of_16_bits,
    has_16_bits,
    samples_of,
    stretched,
)
from detbench.data.images.tags import find_orientation

# Pillow's names. Among those left out are EPS and WMF, which are programs rather than pixels.
_OTHER_FORMATS = ("WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "SUN")
FORMATS = ("JPEG", "MPO", "PNG", "TIFF", *_OTHER_FORMATS)
_FIX = "Convert it to JPEG, PNG, TIFF, WebP or BMP."

_PREFIX_BYTES = 16
_OTHER_SIGNATURES = {b"ftyphei": "HEIC", b"JXL ": "JPEG XL", b"%PDF": "PDF", b"<svg": "SVG"}
_GIF_END = b";"

_JPEG2000_START = b"\xff\x4f\xff\x51"
_JPEG2000_END = b"\xff\xd9"
_JPEG2000_DEPTH_OFFSET = 42  # from that start, to the first channel's bits less one
_JPEG2000_SIGNED_FLAG = 0x80
_MAX_16_BITS = 2**16 - 1


def read_header(file: IO[bytes]) -> Header:
    """Read an image file's header. Refuse what could not be decoded rightly."""
    file.seek(0)
    prefix = file.read(_PREFIX_BYTES)
    if not prefix:
        raise Damaged("it is empty")
    for module in (jpeg, png, tiff):
        if prefix.startswith(module.SIGNATURES):
            return module.read_header(file)
    name = _format_name(prefix)
    if name is None:
        raise Unsupported(f"is in no image format that detbench reads. {_FIX}")
    if name not in _OTHER_FORMATS:
        raise format_error(name)
    return _read_other_header(file, name)


def format_error(name: str) -> Unsupported:
    return Unsupported(f"is in the {name} format, which detbench does not read. {_FIX}")


def _format_name(prefix: bytes) -> str | None:
    for signature, name in _OTHER_SIGNATURES.items():
        if signature in prefix:
            return name
    Image.init()
    for name in (*_OTHER_FORMATS, *Image.OPEN):
        _, accepts = Image.OPEN.get(name, (None, None))
        verdict = accepts(prefix.ljust(_PREFIX_BYTES)) if accepts else False
        if isinstance(verdict, str):
            raise Unsupported(f"is in the {name} format, which this build of Pillow lacks. {_FIX}")
        if verdict:
            return name
    return None


def _open(file: IO[bytes], name: str) -> ImageFile:
    """Open a file without `Image.open`, which warns of sizes that are within `limits`."""
    file.seek(0)
    factory, _ = Image.OPEN[name]
    image = factory(file, "")
    # A user's script may have told Pillow to accept truncated files, which then end in black.
    if name not in ("WEBP", "AVIF"):  # Their decoders refuse those regardless.
        vars(image)["load_read"] = partial(_read_more, file)
    return image


def _read_more(file: IO[bytes], count: int) -> bytes:
    content = file.read(count)
    if not content:
        raise Damaged("it ends early")
    return content


def _read_other_header(file: IO[bytes], name: str) -> Header:
    try:
        image = _open(file, name)
    except (OSError, SyntaxError) as error:
        if not str(error).startswith(("Unsupported", "not a PPM")):
            raise
        raise Unsupported(f"is a kind of {name} that Pillow cannot read. {_FIX}") from None
    check_mode(image)
    if name == "JPEG2000":
        _check_jpeg2000(file, image)
    header = Header(
        format=name,
        stored_size=(image.height, image.width),
        orientation=find_orientation(image.info.get("exif", b""), image.info.get("xmp", b"")),
        decode=partial(samples_of, image),
        has_16_bits=has_16_bits(image),
        has_transparency=image.has_transparency_data,
        lacks_end=_may_lack_end(file, image),
    )
    return _adapt_to_ppm(file, image, header) if name == "PPM" else header


def _may_lack_end(file: IO[bytes], image: ImageFile) -> bool:
    if image.format == "GIF":
        return not ends_with(file, _GIF_END)
    if image.format in ("WEBP", "JPEG2000"):
        return False  # The whole file has been looked at.
    codec, _, offset, args = image.tile[0]
    if image.format == "BMP" and codec == "raw" and isinstance(args, tuple):
        _, row_bytes, _ = args
        return offset + row_bytes * image.height > file_size(file)
    return True


def _check_jpeg2000(file: IO[bytes], image: ImageFile) -> None:
    file.seek(0)
    content = file.read()
    start = content.index(_JPEG2000_START)
    if content.rfind(_JPEG2000_END) < start:
        raise Damaged("it ends early")
    depth = content[start + _JPEG2000_DEPTH_OFFSET]
    if depth & _JPEG2000_SIGNED_FLAG or (depth >= 8 and not has_16_bits(image)):
        raise Unsupported("is a JPEG 2000 with signed or deep colour pixels. Convert it to PNG.")


def _adapt_to_ppm(file: IO[bytes], image: ImageFile, header: Header) -> Header:
    """Read samples of two bytes as they are. Pillow would cut colour to 8 bits, and slowly."""
    codec, _, offset, args = image.tile[0]
    white = _MAX_16_BITS if image.mode == "I" else 255
    if codec != "raw" and isinstance(args, tuple):
        _, white = args
    if codec == "ppm_plain":
        if white == _MAX_16_BITS and image.mode != "I":
            raise Unsupported("is a text PPM with 16-bit colour pixels. Convert it to PNG.")
        return header
    sample_bytes = 1 if white <= 255 else 2
    sample_bits = 1 if image.mode == "1" else 8 * sample_bytes
    row_bytes = math.ceil(image.width * len(image.getbands()) * sample_bits / 8)
    header = header._replace(lacks_end=offset + row_bytes * image.height > file_size(file))
    if sample_bytes == 1:
        return header
    decode = partial(_decode_deep_ppm, file, image.mode, white)
    return header._replace(decode=decode, has_16_bits=white == _MAX_16_BITS)


def _decode_deep_ppm(file: IO[bytes], mode: str, white: int) -> Samples:
    def unpacked_as(raw_mode: str) -> ImageFile:
        image = _open(file, "PPM")
        image.tile = [tile._replace(codec_name="raw", args=raw_mode) for tile in image.tile]
        return image

    if mode == "I":
        samples = samples_of(unpacked_as("I;16B"))
    else:
        samples = colour_of_16_bits(unpacked_as, mode)
    return samples if white == _MAX_16_BITS else stretched(samples, white)
