"""Pre-labels as YOLO's text files, in the layout that CVAT calls Ultralytics YOLO."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import yaml

from detbench import outputs
from detbench.inference.polygons import joined
from detbench.inference.prelabels.labels import Images, LabelledImage, Object

_FOLDER = "yolo"


def claimed(folder: Path, names: list[Path]) -> list[Path]:
    """A text file has no room for a mark. Only its new content shows that nothing would be lost."""
    return []


def write(folder: Path, images: Images, classes: list[str]) -> Path:
    root = folder / _FOLDER
    if root.exists():
        for name, text in _files(images, classes):
            _claim(root / name, _encoded(text))
    for name, text in _files(images, classes):
        outputs.write_bytes(root / name, _encoded(text), durable=False)
    return root


def _claim(file: Path, content: bytes) -> None:
    """An empty file counts too: a person has deleted all the false detections in it."""
    if content and file.is_file() and file.stat().st_size == 0:
        raise outputs.refusal_to_overwrite([file])
    outputs.claim({file: content})


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")  # A file's name keeps its bytes.


def _files(images: Images, classes: list[str]) -> Iterator[tuple[Path, str]]:
    listing = []
    for image in images():
        listing.append(f"images/train/{image.name.as_posix()}\n")
        rows = [_row(found, classes.index(found.name), image) for found in image.objects]
        yield "labels/train" / image.name.with_suffix(".txt"), "".join(rows)
    yield Path("train.txt"), "".join(listing)
    description = {"path": ".", "train": "train.txt", "names": dict(enumerate(classes))}
    text = yaml.safe_dump(description, sort_keys=False, allow_unicode=True)
    yield Path("data.yaml"), outputs.YOLO_HEADER + text


def _row(found: Object, class_index: int, image: LabelledImage) -> str:
    """Return an object's one polygon, or else its centre and size, in shares of the image."""
    if found.polygons:
        points = joined(found.polygons)
    else:
        x, y, width, height = found.bbox
        points = np.array([(x + width / 2, y + height / 2), (width, height)])
    shares = (points / image.size[::-1]).clip(0, 1)
    return " ".join([str(class_index), *(f"{share:.6f}" for share in shares.ravel())]) + "\n"
