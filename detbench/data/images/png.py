"""Reads PNG files. Pillow gets them without their metadata, so nothing odd in it can matter."""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import IO, NamedTuple

import numpy as np
from PIL.PngImagePlugin import PngImageFile

from detbench.data.images.header import Damaged, Header, Samples, file_size, read_at
from detbench.data.images.samples import colour_of_16_bits, samples_of
from detbench.data.images.tags import find_orientation

SIGNATURES = (b"\x89PNG\r\n\x1a\n",)

_CHUNK_START = struct.Struct(">I4s")  # the content's length, and the kind
_CHECKSUM_BYTES = 4
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_XMP_KEYWORD = b"XML:com.adobe.xmp\0"
_MAX_XMP_BYTES = 2**20

# Colour types.
_GREY = 0
_RGB = 2
_PALETTE = 3
_GREY_AND_ALPHA = 4
_RGBA = 6


class _Chunk(NamedTuple):
    kind: bytes
    offset: int
    length: int  # with the chunk's start and checksum


def read_header(file: IO[bytes]) -> Header:
    chunks = list(_chunks(file))
    first_of_kind = {chunk.kind: chunk for chunk in reversed(chunks)}
    if b"IHDR" not in first_of_kind or b"IDAT" not in first_of_kind:
        raise Damaged("it has no size or no pixels")
    fields = _content(_read_chunk(file, first_of_kind[b"IHDR"]))
    width, height, bits, colour_type = struct.unpack_from(">IIBB", fields)
    if colour_type == _PALETTE and b"PLTE" not in first_of_kind:
        raise Damaged("it has no palette")
    return Header(
        format="PNG",
        stored_size=(height, width),
        orientation=_orientation(file, chunks),
        decode=partial(_decode, file, chunks, bits, colour_type),
        has_16_bits=bits == 16,
        has_transparency=colour_type in (_GREY_AND_ALPHA, _RGBA) or b"tRNS" in first_of_kind,
        has_more_pages=b"fdAT" in first_of_kind,
    )


def _chunks(file: IO[bytes]) -> Iterator[_Chunk]:
    """Find every chunk, since the orientation may come after the pixels."""
    offset = len(SIGNATURES[0])
    size = file_size(file)
    kind = b""
    while kind != b"IEND":
        if offset + _CHUNK_START.size + _CHECKSUM_BYTES > size:
            raise Damaged("it ends early")
        file.seek(offset)
        content_length, kind = _CHUNK_START.unpack(file.read(_CHUNK_START.size))
        if not kind.isalpha():
            raise Damaged("a chunk has no name")
        length = _CHUNK_START.size + content_length + _CHECKSUM_BYTES
        yield _Chunk(kind, offset, length)
        offset += length


def _read_chunk(file: IO[bytes], chunk: _Chunk) -> bytes:
    """Return a whole chunk, if its checksum is right. Pillow would not test that of the pixels."""
    whole = read_at(file, chunk.offset, chunk.length)
    checksum = zlib.crc32(_content(whole), zlib.crc32(chunk.kind))
    if checksum != int.from_bytes(whole[-_CHECKSUM_BYTES:], "big"):
        raise Damaged(f"its {chunk.kind.decode()} chunk has a wrong checksum")
    return whole


def _content(whole_chunk: bytes) -> bytes:
    return whole_chunk[_CHUNK_START.size : -_CHECKSUM_BYTES]


def _orientation(file: IO[bytes], chunks: list[_Chunk]) -> int:
    exif = xmp = b""
    for chunk in chunks:
        with suppress(Damaged, zlib.error):
            if chunk.kind == b"eXIf":
                exif = exif or _content(_read_chunk(file, chunk))
            elif chunk.kind == b"iTXt" and chunk.length <= _MAX_XMP_BYTES:
                xmp = xmp or _xmp_in(_content(_read_chunk(file, chunk)))
    return find_orientation(exif, xmp)


def _xmp_in(text_chunk: bytes) -> bytes:
    if not text_chunk.startswith(_XMP_KEYWORD):
        return b""
    fields = text_chunk.removeprefix(_XMP_KEYWORD)
    is_compressed = fields.startswith(b"\1")
    *_, text = fields[2:].split(b"\0", 2)  # after the language, and the keyword in it
    return zlib.decompressobj().decompress(text, _MAX_XMP_BYTES) if is_compressed else text


def _decode(file: IO[bytes], chunks: list[_Chunk], bits: int, colour_type: int) -> Samples:
    kept = [_read_chunk(file, chunk) for chunk in chunks if chunk.kind in _PIXEL_CHUNKS]
    content = b"".join([*SIGNATURES, *kept])
    if bits != 16 or colour_type == _GREY:
        return samples_of(PngImageFile(io.BytesIO(content)))

    def unpacked_as(raw_mode: str) -> PngImageFile:
        image = PngImageFile(io.BytesIO(content))
        image.tile = [tile._replace(args=raw_mode) for tile in image.tile]
        return image

    if colour_type == _GREY_AND_ALPHA:
        four_bytes = np.asarray(unpacked_as("RGBA"))
        return four_bytes.view(">u2")[..., 0].astype(np.uint16)
    return colour_of_16_bits(unpacked_as, "RGB" if colour_type == _RGB else "RGBA")
