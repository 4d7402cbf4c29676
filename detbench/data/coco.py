"""The one reader of COCO annotation files, for training and scoring alike.

It repairs what has one sensible reading, records each repair, and refuses the rest.
"""

import math
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detbench.console import log
from detbench.data.segmentations import Segmentations
from detbench.errors import InputError, some
from detbench.files import read_json

Id = int | str
Problems = dict[str, list[Any]]


class Category(NamedTuple):
    id: Id
    name: str


@dataclass
class Annotations:
    """N images, sorted by id, and their M objects, sorted by image."""

    path: Path
    categories: list[Category]  # in the file's order, without repeats or a placeholder
    listed_names: list[str]  # every entry of `categories`, which is how legacy labels count
    image_ids: list[Id]  # as written in the file
    file_names: list[str]
    sizes: NDArray[np.int64]  # [N, 2] height and width; 0 where the file has none
    first_object: NDArray[np.int64]  # [N + 1]
    boxes: NDArray[np.float64]  # [M, 4] xywh, not clipped
    classes: NDArray[np.int64]  # [M] index into `categories`
    crowd: NDArray[np.bool_]  # [M]
    areas: NDArray[np.float64]  # [M]; NaN where the file has none
    object_ids: NDArray[np.bytes_]  # [M] for messages
    masks: Segmentations
    problems: Problems  # what was repaired or dropped, and the ids of the records

    @property
    def names(self) -> list[str]:
        return [category.name for category in self.categories]

    @property
    def image_of_object(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.sizes)), np.diff(self.first_object))

    def size(self, image: int) -> tuple[int, int]:
        return int(self.sizes[image, 0]), int(self.sizes[image, 1])

    def log_problems(self) -> None:
        for problem, ids in self.problems.items():
            log.warning(f"{self.path}: {problem} ({len(ids)}x; id {some(ids)}).")


def canonical_id(value: Any) -> Id:
    """Make 7, 7.0 and "7" the same id."""
    if isinstance(value, int) or (isinstance(value, str) and value.isdecimal()):
        return int(value)
    return int(as_number(value)) if as_number(value).is_integer() else str(value)


def as_number(value: Any) -> float:
    """Return a number, which may be written as a string, or else NaN."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def as_box(value: Any) -> list[float] | None:
    box = [as_number(x) for x in value] if isinstance(value, list) else []
    return box if len(box) == 4 and math.isfinite(sum(box)) else None


def read_coco(path: Path) -> Annotations:
    tree = read_json(path, "annotation file")
    problems: Problems = defaultdict(list)
    images = _unique_images(path, _records(path, tree, "images", ("id",)), problems)
    entries = _records(path, tree, "categories", ("id", "name"))
    objects = _records(path, tree, "annotations", ("image_id", "category_id"))
    used = {canonical_id(x["category_id"]) for x in objects}
    categories, listed_names = _categories(path, entries, used, problems)

    image_index = {canonical_id(image["id"]): i for i, image in enumerate(images)}
    class_index = {canonical_id(category.id): i for i, category in enumerate(categories)}
    by_image: list[list[dict[str, Any]]] = [[] for _ in images]
    for place, record in enumerate(objects):
        record.setdefault("id", f"#{place}")
        if (image := image_index.get(canonical_id(record["image_id"]))) is None:
            problems["an annotation's image is not listed, so it is dropped"].append(record["id"])
        elif canonical_id(record["category_id"]) not in class_index:
            problems["an annotation's category is not listed, so it is dropped"].append(
                record["id"]
            )
        else:
            by_image[image].append(record)

    sizes = [_size(image) for image in images]
    records = [record for group in by_image for record in group]
    masks, boxes = _shapes(by_image, sizes, problems)
    if objects and not records:
        raise InputError(
            f"No annotation in {path} has an image_id and a category_id that the file lists. "
            "Export it again, with its images and categories."
        )
    return Annotations(
        path=path,
        categories=categories,
        listed_names=listed_names,
        image_ids=[image["id"] for image in images],
        file_names=[str(image.get("file_name") or "") for image in images],
        sizes=np.array(sizes, np.int64),
        first_object=np.cumsum([0, *map(len, by_image)]),
        boxes=np.array(boxes, np.float64).reshape(-1, 4),
        classes=np.array([class_index[canonical_id(x["category_id"])] for x in records], np.int64),
        crowd=np.array([_flag(x.get("iscrowd")) for x in records], bool),
        areas=np.array([as_number(x.get("area")) for x in records], np.float64),
        object_ids=np.array([ascii(x["id"])[:40] for x in records], np.bytes_),
        masks=masks,
        problems=problems,
    )


def _records(path: Path, tree: Any, section: str, fields: tuple[str, ...]) -> list[dict[str, Any]]:
    if not isinstance(tree, dict):
        raise InputError(
            f"{path} is not a COCO annotation file, which is an object with images, annotations "
            "and categories. A list is usually a results file; give the ground truth here."
        )
    records = tree.get(section) or []
    if not isinstance(records, list) or (not records and section != "annotations"):
        raise InputError(
            f"{path} has no list of {section}, so there is nothing to train on or to score "
            "against. Export the labelled data in COCO format."
        )
    for place, record in enumerate(records):
        for field in fields:
            if not isinstance(record, dict) or not isinstance(record.get(field), int | float | str):
                raise InputError(
                    f"In {path}, entry {place} of {section} has no {field}. Add it, or remove "
                    "the entry."
                )
    return records


def _unique_images(
    path: Path, images: list[dict[str, Any]], problems: Problems
) -> list[dict[str, Any]]:
    by_id: dict[Id, dict[str, Any]] = {}
    for image in images:
        first = by_id.setdefault(canonical_id(image["id"]), image)
        if first.get("file_name") != image.get("file_name"):
            raise InputError(
                f"In {path}, {first.get('file_name')} and {image.get('file_name')} share the image "
                f"id {image['id']}, so their annotations cannot be told apart. Give each its own."
            )
        if first is not image:
            problems["an image is listed twice, and used once"].append(image["id"])
    return [by_id[key] for key in sorted(by_id, key=lambda key: (isinstance(key, str), key))]


def _categories(
    path: Path, entries: list[dict[str, Any]], used: set[Id], problems: Problems
) -> tuple[list[Category], list[str]]:
    kept: dict[Id, Category] = {}
    for entry in entries:
        key, name = (
            canonical_id(entry["id"]),
            unicodedata.normalize("NFC", str(entry["name"]).strip()),
        )
        placeholder = "background" in name.lower() or entry.get("supercategory") == "none"
        if key == 0 and key not in used and placeholder and len(entries) > 1:
            problems["an unused placeholder category is left out"].append(key)
        elif key not in kept:
            kept[key] = Category(entry["id"], name)
        elif kept[key].name == name:
            problems["a category is listed twice, and used once"].append(key)
        else:
            raise InputError(
                f"In {path}, {kept[key].name!r} and {name!r} share the category id {key}. "
                "Give each its own."
            )
    times = Counter(category.name for category in kept.values())
    for key, category in kept.items():
        if times[category.name] > 1:
            problems["categories share a name, so their ids are added to it"].append(key)
            kept[key] = category._replace(name=f"{category.name} ({key})")
    listed = [kept.get(canonical_id(entry["id"])) for entry in entries]
    return list(kept.values()), [category.name if category else "" for category in listed]


def _shapes(
    by_image: list[list[dict[str, Any]]], sizes: list[tuple[int, int]], problems: Problems
) -> tuple[Segmentations, list[list[float]]]:
    masks, boxes = Segmentations(), list[list[float]]()
    for records, size in zip(by_image, sizes, strict=True):
        for record in records:
            if problem := masks.add(record.get("segmentation"), size):
                problems[problem].append(record["id"])
            if (box := as_box(record.get("bbox"))) is None:
                problems["there is no bbox of four numbers; the mask's is used, if any"].append(
                    record["id"]
                )
                x1, y1, x2, y2 = masks.extent(len(boxes), max(size[0], 1)).tolist()
                box = [x1, y1, x2 - x1, y2 - y1]
            boxes.append(box)
    return masks, boxes


def _size(image: dict[str, Any]) -> tuple[int, int]:
    height, width = as_number(image.get("height")), as_number(image.get("width"))
    return (round(height), round(width)) if 1 <= height < 2**31 and 1 <= width < 2**31 else (0, 0)


def _flag(value: Any) -> bool:
    return bool(value) and (as_number(value) > 0 or str(value).lower() == "true")
