"""Draws objects on images."""

import colorsys
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from detbench.data import rle
from detbench.data.images.resize import Pixels

_LEAST_SIDE = 480  # Smaller images are enlarged, so that captions do not hide them.
# Pillow's own font is Latin only. These come with Linux, macOS or Windows.
_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "arial.ttf", "msyh.ttc")


class Mark(NamedTuple):
    label: int  # decides the colour
    name: str
    score: float | None
    bbox: Sequence[float]  # xywh
    segmentation: dict[str, Any] | None  # RLE
    keypoints: Sequence[float] = ()  # x, y, and above 0 if there is one; and so on


def draw(pixels: Pixels, marks: Sequence[Mark], *, longest: int | None = None) -> Image.Image:
    """Draw masks, boxes and captions, the first on top, in a picture of at most `longest` px."""
    height, width = pixels.shape[:2]
    zoom: float = -(-_LEAST_SIDE // max(height, width))
    zoom = min(zoom, longest / max(height, width)) if longest else zoom
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    picture = Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR, reducing_gap=2)
    several = len({mark.label for mark in marks}) > 1  # Else colour tells the objects apart.
    painted = [(x, _colour(x.label + (0 if several else i))) for i, x in enumerate(marks)][::-1]
    for mark, colour in painted:
        if mark.segmentation is not None:
            _shade(picture, mark.segmentation, zoom, colour)
    pen, unit = ImageDraw.Draw(picture), max(size) / _LEAST_SIDE
    for mark, colour in painted:
        x, y, w, h = (value * zoom for value in mark.bbox)
        outline = (x, y, x + max(w, 0), y + max(h, 0))
        pen.rectangle(outline, outline=colour, width=round(1.5 * unit))
        for x, y, present in np.reshape(mark.keypoints, (-1, 3)).tolist():
            if present > 0:
                pen.circle((x * zoom, y * zoom), 2.5 * unit, fill=colour, outline="black")
    for mark, colour in painted:
        name, font = _lettering(" ".join(mark.name.split())[:40], mark.label, round(9 * unit) + 3)
        caption = name if mark.score is None else f"{name} {mark.score:.2f}"
        _, _, right, bottom = pen.textbbox((0, 0), caption, font)
        x = max(min(mark.bbox[0] * zoom, picture.width - right - 4), 0)
        y = max(mark.bbox[1] * zoom - bottom - 2, 0)
        pen.rectangle((x, y, x + right + 4, y + bottom + 2), fill=colour)
        pen.text((x + 2, y), caption, "black", font)
    return picture


def _shade(picture: Image.Image, mask: dict[str, Any], zoom: float, colour: Any) -> None:
    runs, (height, width) = rle.parse_runs(mask)
    left, top, right, bottom = (rle.extent(runs, height) * zoom).round().astype(int).tolist()
    rows = ((np.arange(top, bottom) + 0.5) / zoom).astype(int).clip(max=height - 1)
    columns = ((np.arange(left, right) + 0.5) / zoom).astype(int).clip(max=width - 1)
    if len(rows) and len(columns):
        opacity = rle.sample(runs, height, rows, columns) * np.uint8(115)
        picture.paste(colour, (left, top, right, bottom), Image.fromarray(opacity))


@lru_cache(1024)
def _lettering(name: str, label: int, size: int) -> tuple[str, Any]:
    """Return a name and a font that has all its letters or, failing that, the label's number."""
    for file in (None, *_FONTS):
        with suppress(OSError):
            font: Any = ImageFont.truetype(file, size) if file else ImageFont.load_default(size)
            blank = bytes(font.getmask("\uffff"))
            if all(x.isascii() or bytes(font.getmask(x)) != blank for x in name):
                return name, font
    return f"class {label}", ImageFont.load_default(size)


def _colour(label: int) -> tuple[int, ...]:
    """Step round the hues by the golden ratio, which keeps neighbouring labels apart."""
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.6, 1))
