"""Draws detections on images."""

import colorsys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from detbench.data import rle
from detbench.data.dataset import Dataset
from detbench.data.images import Pixels
from detbench.files import read_json

_LEAST_SIDE = 480  # Smaller images are enlarged, so that captions do not hide them.


class Mark(NamedTuple):
    label: int  # decides the colour
    caption: str
    bbox: Sequence[float]  # xywh
    segmentation: dict[str, Any] | None  # RLE


def draw(pixels: Pixels, marks: Sequence[Mark]) -> Image.Image:
    """Draw masks, boxes and captions. The first mark ends up on top."""
    height, width = pixels.shape[:2]
    zoom = -(-_LEAST_SIDE // max(height, width))
    picture = Image.fromarray(pixels).resize(
        (width * zoom, height * zoom), Image.Resampling.BICUBIC
    )
    for mark in reversed(marks):
        if mark.segmentation is not None:
            runs = rle.parse_runs(mark.segmentation)[0]
            opacity = (np.arange(len(runs)) % 2 * 115).astype(np.uint8).repeat(runs)
            mask = Image.fromarray(opacity.reshape(width, height).T)
            picture.paste(
                _colour(mark.label), mask=mask.resize(picture.size, Image.Resampling.NEAREST)
            )
    pen, unit = ImageDraw.Draw(picture), max(picture.size) / _LEAST_SIDE
    font = ImageFont.load_default(round(10 * unit) + 2)
    for mark in reversed(marks):
        x, y, w, h = (value * zoom for value in mark.bbox)
        pen.rectangle((x, y, x + w, y + h), outline=_colour(mark.label), width=round(1.5 * unit))
        _, _, right, bottom = pen.textbbox((0, 0), mark.caption, font)
        x, y = max(min(x, picture.width - right - 4), 0), max(y - bottom - 2, 0)
        pen.rectangle((x, y, x + right + 4, y + bottom + 2), fill=_colour(mark.label))
        pen.text((x + 2, y), mark.caption, "black", font)
    return picture


def draw_results(
    dataset: Dataset, results: Path, output: Path, *, images: int, least_score: float
) -> None:
    """Draw a data set's first images, with the results that evaluation left in a folder."""
    data, rows = dataset.annotations, read_json(results / "bbox.json", "results file")
    if (results / "segm.json").exists():
        rows = [
            a | b
            for a, b in zip(rows, read_json(results / "segm.json", "results file"), strict=True)
        ]
    classes = {x.id: (label, x.name) for label, x in enumerate(data.categories, 1)}
    output.mkdir(parents=True, exist_ok=True)
    for image, image_id in enumerate(data.image_ids[:images]):
        marks = []
        for row in rows:
            if row["image_id"] == image_id and row["score"] >= least_score:
                label, name = classes[row["category_id"]]
                marks.append(
                    Mark(label, f"{name} {row['score']:.2f}", row["bbox"], row.get("segmentation"))
                )
        draw(dataset.read(image), marks).save(output / f"{dataset.path(image).stem}.png")


def _colour(label: int) -> tuple[int, ...]:
    """Step round the hues by the golden ratio, which keeps neighbouring labels apart."""
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.6, 1))
