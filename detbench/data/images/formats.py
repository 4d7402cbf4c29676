"""Tells a file's format by its content, and opens the formats that have no module of their own."""

import io
import os
from functools import partial
from typing import IO

from PIL import Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from detbench.data.images import png, tiff
from detbench.data.images.header import Damaged, Header, Samples, Unsupported
from detbench.data.images.orientation import orientation_in
from detbench.data.images.samples import check_mode, has_16_bits, samples_of

# Pillow's names. Among those left out are EPS and WMF, which are programs rather than pixels.
_OTHER_FORMATS = ("WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "SUN")
FORMATS = ("JPEG", "MPO", "PNG", "TIFF", *_OTHER_FORMATS)

_JPEG_START = b"\xff\xd8\xff"
_JPEG_END = b"\xff\xd9"


def read_header(file: IO[bytes]) -> Header:
    """Read an image file's header. Refuse what could not be decoded rightly."""
    file.seek(0)
    start = file.read(len(png.SIGNATURE))
    file.seek(0)
    if not start:
        raise Damaged("it is empty")
    if start.startswith(_JPEG_START):
        return _read_jpeg_header(file)
    if start.startswith(png.SIGNATURE):
        return png.read_header(file)
    if start.startswith(tiff.SIGNATURES):
        return tiff.read_header(file)
    return _read_other_header(file)


def format_error() -> Unsupported:
    return Unsupported(
        "is in no image format that detbench reads. Convert it to JPEG, PNG, TIFF, WebP or BMP."
    )


def _read_jpeg_header(file: IO[bytes]) -> Header:
    try:
        image = JpegImageFile(file)
    except SyntaxError as error:
        if str(error).startswith("cannot handle"):  # 12 bits, or two channels
            raise Unsupported(f"is a JPEG of which Pillow {error}. Convert it to PNG.") from None
        raise
    return Header(
        format="JPEG",
        stored_size=(image.height, image.width),
        orientation=orientation_in(image.info.get("exif", b"")),
        decode=partial(_decode_jpeg, file),
        may_be_truncated=_lacks_jpeg_end(file, first_pixel=file.tell()),
    )


def _lacks_jpeg_end(file: IO[bytes], first_pixel: int) -> bool:
    file.seek(-len(_JPEG_END), os.SEEK_END)
    if file.read() == _JPEG_END:
        return False
    file.seek(first_pixel)  # Phones append other things, such as a video.
    return _JPEG_END not in file.read()


def _decode_jpeg(file: IO[bytes]) -> Samples:
    file.seek(0)
    content = file.read() + _JPEG_END  # With it, the decoder fills in what a truncated file lacks.
    image = JpegImageFile(io.BytesIO(content))
    image.decodermaxblock = len(content)  # Arithmetic decoding cannot wait for more input.
    return samples_of(image)


def _read_other_header(file: IO[bytes]) -> Header:
    try:
        image = Image.open(file, formats=_OTHER_FORMATS)
    except UnidentifiedImageError:
        raise format_error() from None
    check_mode(image)
    return Header(
        format=str(image.format),
        stored_size=(image.height, image.width),
        orientation=orientation_in(image.info.get("exif", b"")),
        decode=partial(samples_of, image),
        has_16_bits=has_16_bits(image),
        has_transparency=image.has_transparency_data,
        may_be_truncated=not _is_known_to_be_whole(file, image),
    )


def _is_known_to_be_whole(file: IO[bytes], image: ImageFile) -> bool:
    if image.format == "WEBP":
        return True  # Opening it has looked at the whole file.
    if image.format != "BMP":
        return False
    codec, _, offset, arguments = image.tile[0]
    if codec != "raw" or not isinstance(arguments, tuple):
        return False
    _, row_bytes, _ = arguments
    return offset + row_bytes * image.height <= file.seek(0, os.SEEK_END)
