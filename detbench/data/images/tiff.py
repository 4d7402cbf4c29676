"""Reads TIFF files.

Pillow misreads or refuses many layouts, but reads a grey page rightly. So it is given each plane
as a grey page of its own, with a pixel's samples side by side, and without any metadata. Only
pages whose samples are not simply whole bytes keep their layout.
"""

import io
import math
import struct
from contextlib import suppress
from typing import IO

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import PREFIXES, TiffImageFile

from detbench.data.images.header import Damaged, Header, Samples, Unsupported, file_size, read_at
from detbench.data.images.samples import pixel_type_error, samples_of, stretched
from detbench.data.images.tags import RATIONAL, Directory, find_orientation

SIGNATURES = tuple(PREFIXES)

# Photometric interpretations.
_WHITE_IS_ZERO = 0
_BLACK_IS_ZERO = 1
_RGB = 2
_PALETTE = 3
_CMYK = 5
_YCBCR = 6
_LAB = 8
_CHANNELS = {
    _WHITE_IS_ZERO: 1,
    _BLACK_IS_ZERO: 1,
    _RGB: 3,
    _PALETTE: 1,
    _CMYK: 4,
    _YCBCR: 3,
    _LAB: 3,
}
_OTHER_COLOURS = {4: "mask", 9: "ICC Lab", 10: "ITU Lab", 32803: "raw sensor", 34892: "raw sensor"}

# Compressions.
_NONE = 1
_JPEG = 7
_PACKBITS = 32773
_FAX = (2, 3, 4)
_WITH_PREDICTOR = (5, 8, 32946, 34925, 50000)  # LZW, Deflate twice, LZMA and Zstandard
_COMPRESSIONS = (_NONE, _JPEG, _PACKBITS, *_FAX, *_WITH_PREDICTOR)
_OTHER_COMPRESSIONS = {
    6: "old-style JPEG",
    34712: "JPEG 2000",
    34887: "LERC",
    34933: "PNG",
    50001: "WebP",
    50002: "JPEG XL",
}

_OTHER_SAMPLE_FORMATS = {2: "signed", 3: "floating-point", 5: "complex", 6: "complex"}
_PREMULTIPLIED_ALPHA = 1
_ALPHAS = (_PREMULTIPLIED_ALPHA, 2)
_NO_PREDICTOR = 1
_DIFFERENCES = 2  # the predictor that stores each sample less its left neighbour
_SEPARATE_PLANES = 2
_PREVIEW_FLAG = 1
_REVERSED_BITS = 2
_MAX_SAMPLES = 8  # in a pixel
_FULL_RANGE_YCBCR = (0, 255, 128, 255, 128, 255)
_IMAGE_DEPTH_TAG = 32997

# The types with which tags are written, and their `struct` codes.
_SHORT = 3
_LONG = 4
_BYTES = 7
_CODES = {_SHORT: "H", _LONG: "I", RATIONAL: "I", _BYTES: "B"}
_HEADER_BYTES = 8
_ENTRY_BYTES = 12
_FIELD_BYTES = 4
_VERSION = 42
# All tags that Pillow gets to see.
_PIXEL_TAGS = {
    Tag.ImageWidth: _LONG,
    Tag.ImageLength: _LONG,
    Tag.BitsPerSample: _SHORT,
    Tag.Compression: _SHORT,
    Tag.PhotometricInterpretation: _SHORT,
    Tag.FillOrder: _SHORT,
    Tag.StripOffsets: _LONG,
    Tag.SamplesPerPixel: _SHORT,
    Tag.RowsPerStrip: _LONG,
    Tag.StripByteCounts: _LONG,
    Tag.PlanarConfiguration: _SHORT,
    Tag.T4Options: _LONG,
    Tag.T6Options: _LONG,
    Tag.ColorMap: _SHORT,
    Tag.Predictor: _SHORT,
    Tag.TileWidth: _LONG,
    Tag.TileLength: _LONG,
    Tag.TileOffsets: _LONG,
    Tag.TileByteCounts: _LONG,
    Tag.ExtraSamples: _SHORT,
    Tag.JPEGTables: _BYTES,
    Tag.YCbCrCoefficients: RATIONAL,
    Tag.YCbCrSubSampling: _SHORT,
    Tag.ReferenceBlackWhite: RATIONAL,
}

_Tags = dict[Tag, tuple[int, ...]]


def read_header(file: IO[bytes], page_offset: int | None = None) -> Header:
    """Read the first page's header, or that of the page whose tags are at `page_offset`."""
    directory = Directory(file, page_offset)
    if page_offset is None and directory.number(Tag.NewSubfileType, 0) & _PREVIEW_FLAG:
        raise _layout_error("a preview as its first page, as a camera's raw file has")
    page = _Page(file, directory)
    xmp = b""
    with suppress(Damaged, KeyError):
        xmp = directory.content(Tag.XMLPacket)
    return Header(
        format="TIFF",
        stored_size=(page.height, page.width),
        orientation=find_orientation(directory, xmp),
        decode=page.decode,
        has_16_bits=page.bits == 16 and page.colours != _PALETTE,
        has_transparency=any(extra in _ALPHAS for extra in page.extras),
        has_more_pages=directory.has_next(),
        lacks_end=page.lacks_end(),
    )


def samples_of_loaded(image: TiffImageFile) -> Samples:
    """Return the samples of a page that Pillow has decoded by itself, unless it misreads such."""
    tags = image.tag_v2
    bits = max(tags.get(Tag.BitsPerSample, (1,)))
    colours = tags.get(Tag.PhotometricInterpretation)
    _check_sample_formats(tags.get(Tag.SampleFormat, ()), bits)
    has_planes = tags.get(Tag.PlanarConfiguration) == _SEPARATE_PLANES
    is_plain_colour = bits == 8 and colours in (_RGB, _CMYK) and Tag.ExtraSamples not in tags
    is_compressed_colour = colours == _RGB and tags.get(Tag.Compression, _NONE) != _NONE
    if has_planes and not is_plain_colour and not is_compressed_colour:
        raise Unsupported(
            "was loaded from a TIFF whose layout has separate planes, which Pillow can misread. "
            "Give its path, or an array."
        )
    samples = samples_of(image)
    if bits == 12:
        return stretched(samples, 2**bits - 1)
    return ~samples if bits == 16 and colours == _WHITE_IS_ZERO else samples


def _layout_error(layout: str) -> Unsupported:
    return Unsupported(f"is a TIFF whose layout has {layout}. Convert it to a grey or RGB PNG.")


def _check_sample_formats(sample_formats: tuple[int, ...], bits: int) -> None:
    for sample_format in sample_formats:
        if sample_format in _OTHER_SAMPLE_FORMATS:
            raise pixel_type_error(f"{bits}-bit {_OTHER_SAMPLE_FORMATS[sample_format]}")


class _Page:
    """A page whose layout can be read. Its pixels lie in blocks, which are strips or tiles."""

    def __init__(self, file: IO[bytes], directory: Directory) -> None:
        self._file = file
        self._directory = directory
        number = directory.number
        self.height = number(Tag.ImageLength, 0)
        self.width = number(Tag.ImageWidth, 0)
        self.bits = number(Tag.BitsPerSample, 1)
        self.colours = number(Tag.PhotometricInterpretation, _BLACK_IS_ZERO)
        self.extras = directory.numbers(Tag.ExtraSamples)
        self._num_samples = number(Tag.SamplesPerPixel, 1)
        self._compression = number(Tag.Compression, _NONE)
        self._predictor = number(Tag.Predictor, _NO_PREDICTOR)
        has_planes = number(Tag.PlanarConfiguration, 1) == _SEPARATE_PLANES
        self._num_planes = self._num_samples if has_planes else 1
        self._is_tiled = Tag.TileWidth in directory
        self._block_width = number(Tag.TileWidth, self.width)
        self._offsets_tag = Tag.TileOffsets if self._is_tiled else Tag.StripOffsets
        self._lengths_tag = Tag.TileByteCounts if self._is_tiled else Tag.StripByteCounts
        self._check_pixel_type()
        self._check_compression()
        self._check_channels()
        if self._keeps_layout():
            self._check_kept_layout()
        self._blocks = self._find_blocks()

    def lacks_end(self) -> bool:
        return max(offset + length for offset, length in self._blocks) > file_size(self._file)

    def decode(self) -> Samples:
        if self._keeps_layout():
            samples = samples_of(self._open(self._blocks, self._tags({})))
            return stretched(samples, 2**self.bits - 1) if self.bits > 8 else samples
        per_plane = len(self._blocks) // self._num_planes
        starts = range(0, len(self._blocks), per_plane)
        planes = [self._decode_plane(self._blocks[start : start + per_plane]) for start in starts]
        return self._to_grey_or_rgb(np.dstack(planes) if len(planes) > 1 else planes[0])

    def _keeps_layout(self) -> bool:
        is_encoded = self._compression == _JPEG or self.colours in (_YCBCR, _LAB)
        return is_encoded or self.bits not in (8, 16)

    def _check_pixel_type(self) -> None:
        _check_sample_formats(self._directory.numbers(Tag.SampleFormat), self.bits)
        depths = set(self._directory.numbers(Tag.BitsPerSample))
        if len(depths) > 1:
            raise pixel_type_error("mixed-depth")
        if self.bits not in (1, 2, 4, 8, 12, 16):
            raise pixel_type_error(f"{self.bits}-bit")

    def _check_compression(self) -> None:
        usable_predictors = [_NO_PREDICTOR]
        if self._compression != _PACKBITS:  # Programs differ on whether it has a predictor.
            usable_predictors.append(_DIFFERENCES)
        if self._compression not in _COMPRESSIONS:
            name = _OTHER_COMPRESSIONS.get(self._compression, f"type {self._compression}")
        elif self._compression == _JPEG and self.bits != 8:
            name = f"{self.bits}-bit JPEG"
        elif self._predictor not in usable_predictors:
            name = f"predictor {self._predictor} in its"
        else:
            return
        raise Unsupported(f"is a TIFF with {name} compression. Save it with LZW or Deflate.")

    def _check_channels(self) -> None:
        if self.colours not in _CHANNELS:
            name = _OTHER_COLOURS.get(self.colours, f"type {self.colours}")
            raise _layout_error(f"{name} colours")
        channels = _CHANNELS[self.colours]
        max_samples = 2 if channels == 1 else _MAX_SAMPLES
        if not channels <= self._num_samples <= max_samples:
            raise _layout_error(f"{self._num_samples} channels that are not grey, RGB or CMYK")
        if self._directory.number(_IMAGE_DEPTH_TAG, 1) > 1:
            raise _layout_error("a volume of slices")
        if self.colours == _PALETTE and len(self._palette()) < 3 << self.bits:
            raise Damaged("its palette is too short")
        is_reversed = self._directory.number(Tag.FillOrder, 1) == _REVERSED_BITS
        if is_reversed and self.bits > 8:
            raise _layout_error("its bits in reverse order")

    def _check_kept_layout(self) -> None:
        if self._num_planes > 1:
            raise _layout_error("separate planes that are not plain bytes")
        if self._predictor != _NO_PREDICTOR and self.bits != 8:
            raise _layout_error(f"a predictor for {self.bits}-bit samples")
        if self.colours == _YCBCR and self._compression == _NONE and not self._is_plain_ycbcr():
            raise _layout_error("uncompressed YCbCr that is subsampled or of limited range")
        try:
            TiffImageFile(io.BytesIO(self._rewritten([(0, 0)], self._tags({}))))
        except SyntaxError:
            layout = (
                f"{self._num_samples} samples of {self.bits} bits in colour type {self.colours}"
            )
            raise _layout_error(layout) from None

    def _is_plain_ycbcr(self) -> bool:
        fractions = self._directory.numbers(Tag.ReferenceBlackWhite)
        levels = tuple(a / b for a, b in zip(fractions[::2], fractions[1::2], strict=True))
        is_subsampled = self._directory.numbers(Tag.YCbCrSubSampling) != (1, 1)
        return not is_subsampled and levels in ((), _FULL_RANGE_YCBCR)

    def _find_blocks(self) -> list[tuple[int, int]]:
        """Return the offset and the length of each block."""
        height_tag = Tag.TileLength if self._is_tiled else Tag.RowsPerStrip
        block_height = self._directory.number(height_tag, self.height)
        if min(self.height, self.width, block_height, self._block_width) < 1:
            raise Damaged("it gives no size")
        per_plane = math.ceil(self.height / block_height) * math.ceil(
            self.width / self._block_width
        )
        count = per_plane * self._num_planes
        offsets = self._directory.numbers(self._offsets_tag)[:count]
        lengths = self._directory.numbers(self._lengths_tag)[:count]
        if not lengths:
            lengths = tuple(file_size(self._file) - offset for offset in offsets)
        if min(len(offsets), len(lengths)) < count:
            raise Damaged("some of its strips or tiles are not listed")
        if not all(offsets) or not all(lengths):
            raise _layout_error("strips or tiles that are left out")
        return list(zip(offsets, lengths, strict=True))

    def _palette(self) -> Samples:
        content = self._directory.content(Tag.ColorMap) if Tag.ColorMap in self._directory else b""
        return np.frombuffer(content, f"{self._directory.byte_order}u2")

    def _tags(self, changed: _Tags) -> _Tags:
        """Return the tags for a page with one plane."""
        tags = {tag: self._directory.numbers(tag) for tag in _PIXEL_TAGS if tag not in changed}
        tags[Tag.PhotometricInterpretation] = (self.colours,)
        tags[Tag.PlanarConfiguration] = ()
        return tags | changed

    def _decode_plane(self, blocks: list[tuple[int, int]]) -> Samples:
        """Return a plane's [H, W, S] samples."""
        num_samples = self._num_samples // self._num_planes
        as_grey: _Tags = {
            Tag.ImageWidth: (self.width * num_samples,),
            Tag.TileWidth: (self._block_width * num_samples,) if self._is_tiled else (),
            Tag.BitsPerSample: (self.bits,),
            Tag.SamplesPerPixel: (1,),
            Tag.PhotometricInterpretation: (_BLACK_IS_ZERO,),
            Tag.ExtraSamples: (),
            Tag.ColorMap: (),
            Tag.Predictor: (),
        }
        samples = samples_of(self._open(blocks, self._tags(as_grey)))
        samples = samples.reshape(self.height, self.width, num_samples)
        if self._predictor != _DIFFERENCES or self._compression not in _WITH_PREDICTOR:
            return samples
        columns = np.hsplit(samples, range(self._block_width, self.width, self._block_width))
        return np.hstack([column.cumsum(axis=1, dtype=samples.dtype) for column in columns])

    def _to_grey_or_rgb(self, samples: Samples) -> Samples:
        white = 2**self.bits - 1
        channels = _CHANNELS[self.colours]
        colours = samples[..., :channels]
        if self.colours == _PALETTE:
            palette = self._palette()[: 3 << self.bits]
            if palette.max() > 255:  # Some programs write a palette of 8 bits.
                palette = palette >> 8
            return palette.astype(np.uint8).reshape(3, -1).T[colours[..., 0]]
        if self.extras[:1] == (_PREMULTIPLIED_ALPHA,) and self._num_samples > channels:
            alpha = np.maximum(samples[..., channels, None], 1)
            divided = colours.astype(np.uint32) * white // alpha
            colours = np.minimum(divided, white).astype(samples.dtype)
        if self.colours == _CMYK:
            light = (white - colours).astype(np.uint32)
            return ((light[..., :3] * light[..., 3:] + white // 2) // white).astype(samples.dtype)
        if self.colours == _WHITE_IS_ZERO:
            colours = white - colours
        return colours[..., 0] if channels == 1 else colours

    def _open(self, blocks: list[tuple[int, int]], tags: _Tags) -> TiffImageFile:
        image = TiffImageFile(io.BytesIO(self._rewritten(blocks, tags)))
        # Left to allocate, Pillow would apply its limit on pixels to the samples.
        image.im = Image.new(image.mode, image.size).im
        return image

    def _rewritten(self, blocks: list[tuple[int, int]], tags: _Tags) -> bytes:
        """Return a TIFF file that has only these blocks and tags."""
        start = min(offset for offset, _ in blocks)
        end = max(offset + length for offset, length in blocks)
        if self._compression == _NONE:  # Some programs overstate the last strip's length.
            missing = max(end - file_size(self._file), 0)
            end -= min(missing, self._spare_bytes(blocks))
        data = read_at(self._file, start, end - start)
        placement = {
            self._offsets_tag: tuple(offset - start + _HEADER_BYTES for offset, _ in blocks),
            self._lengths_tag: tuple(length for _, length in blocks),
        }
        return _write_tiff(self._directory, data, tags | placement)

    def _spare_bytes(self, blocks: list[tuple[int, int]]) -> int:
        """Return by how much the lengths of a plane's strips exceed what its pixels take."""
        row_bits = self.width * self.bits * self._num_samples // self._num_planes
        needed = self.height * math.ceil(row_bits / 8)
        stated = sum(length for _, length in blocks)
        return 0 if self._is_tiled else max(stated - needed, 0)


def _write_tiff(original: Directory, data: bytes, tags: _Tags) -> bytes:
    """Join a header, the data, the tags and their values, in the original's byte order."""
    order = original.byte_order
    present = sorted(tag for tag, values in tags.items() if values)
    padding = bytes(len(data) % 2)
    directory_offset = _HEADER_BYTES + len(data) + len(padding)
    entries = [struct.pack(f"{order}H", len(present))]
    values_offset = directory_offset + len(entries[0]) + len(present) * _ENTRY_BYTES + _FIELD_BYTES
    long_values = b""
    for tag in present:
        kind = _PIXEL_TAGS[tag]
        values = tags[tag]
        count = len(values) // 2 if kind == RATIONAL else len(values)
        field = struct.pack(f"{order}{len(values)}{_CODES[kind]}", *values)
        if len(field) > _FIELD_BYTES:
            offset = values_offset + len(long_values)
            long_values += field + bytes(len(field) % 2)
            field = struct.pack(f"{order}I", offset)
        entries.append(struct.pack(f"{order}HHI4s", tag, kind, count, field))
    header = original.byte_order_mark + struct.pack(f"{order}HI", _VERSION, directory_offset)
    no_next_page = bytes(_FIELD_BYTES)
    return b"".join([header, data, padding, *entries, no_next_page, long_values])
