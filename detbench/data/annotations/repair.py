"""Checks COCO records, repairs what has one sensible reading, and refuses the rest."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detbench.data.annotations.keypoints import read_keypoints
from detbench.data.annotations.segmentations import Segmentations
from detbench.data.annotations.table import (
    _PER_OBJECT,
    Annotations,
    Category,
    CocoRecords,
    Problems,
    Record,
)
from detbench.data.annotations.values import Id, as_box, as_number, canonical_id
from detbench.data.limits import MAX_OBJECTS, size_problem
from detbench.errors import InputError


def build_annotations(coco: CocoRecords, fields: tuple[str, ...] = ()) -> Annotations:
    """Check and repair a reader's records. `fields` are further numbers of each annotation."""
    path, tree, masks = coco
    problems: Problems = defaultdict(list)
    images = _unique_images(path, _records(path, tree, "images", ("id",)), problems)
    entries = _records(path, tree, "categories", ("id", "name"))
    objects = _records(path, tree, "annotations", ())
    _name_objects(objects, problems)
    category_ids = [canonical_id(x.get("category_id")) for x in objects]
    categories, class_of_id = _categories(path, entries, set(category_ids), problems)
    image_of_id = {canonical_id(image["id"]): i for i, image in enumerate(images)}
    owners = np.array([image_of_id.get(canonical_id(x.get("image_id")), -1) for x in objects], int)
    classes = np.array([class_of_id.get(key, -1) for key in category_ids], int)
    kept = _listed(path, objects, {"image": owners, "category": classes}, problems)
    records, owners = list(compress(objects, kept.tolist())), owners[kept]
    counts = np.bincount(owners, minlength=len(images))
    if counts.max() > MAX_OBJECTS:
        raise InputError(
            f"In {path}, image {images[counts.argmax()]['id']} has {counts.max():,} objects, and "
            f"the limit is {MAX_OBJECTS:,}. Cut the image into tiles."
        )
    sizes = [_size(path, image, problems) for image in images]
    masks, boxes = _shapes(records, masks, problems)
    keypoints, keypoint_names = read_keypoints(entries, records, problems)
    listed = (class_of_id.get(canonical_id(entry["id"])) for entry in entries)
    data = Annotations(
        path=path,
        listed={"images": len(tree["images"]), "annotations": len(objects)},
        categories=categories,
        class_of_id=class_of_id,
        listed_names=["" if index is None else categories[index].name for index in listed],
        image_ids=[image["id"] for image in images],
        file_names=[_file_name(image) for image in images],
        sizes=np.array(sizes, np.int64),
        first_object=np.cumsum([0, *counts]),
        boxes=boxes,
        classes=classes[kept],
        crowd=np.array([_flag(x.get("iscrowd")) for x in records], bool),
        areas=np.array([as_number(x.get("area")) for x in records], np.float64),
        object_ids=np.array([str(x["id"])[:40].encode(errors="replace") for x in records], bytes),
        masks=masks,
        keypoints=keypoints,
        keypoint_names=keypoint_names,
        fields=np.array([[as_number(x.get(k)) for x in records] for k in fields])
        .reshape(len(fields), len(records))
        .T,
        problems=problems,
    )
    for name, column in zip(fields, data.fields.T, strict=True):
        data.note(f"an annotation has no number as its {name}, and gets -1", ~np.isfinite(column))
        column[~np.isfinite(column)] = -1
    data.areas[~np.isfinite(data.areas) | (data.areas <= 0)] = math.nan
    data.note("an annotation has no area; its mask's or box's is used", np.isnan(data.areas))
    order = owners.argsort(stable=True)  # Only now, since the records lie in the file's order.
    return replace(data, **{name: getattr(data, name)[order] for name in _PER_OBJECT})


def _records(path: Path, tree: Any, section: str, fields: tuple[str, ...]) -> list[Record]:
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
        if type(record) is not dict:
            raise InputError(f"In {path}, entry {place} of {section} is not an object. Remove it.")
        for field in fields:
            if not isinstance(record.get(field), int | float | str):
                raise InputError(
                    f"In {path}, entry {place} of {section} has no {field}. Add it, or remove "
                    "the entry."
                )
    return records


def _name_objects(objects: list[Record], problems: Problems) -> None:
    """An annotation's id only serves to name it in messages."""
    for place, record in enumerate(objects):
        if type(record.get("id")) not in (int, str, float):
            record["id"] = f"#{place}"
            problems["an annotation has no id; it is named by its place"].append(record["id"])
    for repeated, times in Counter(record["id"] for record in objects).items():
        if times > 1:
            problems["annotations share an id; all are kept"].append(repeated)


def _unique_images(path: Path, images: list[Record], problems: Problems) -> list[Record]:
    by_id: dict[Id, Record] = {}
    for image in images:
        first = by_id.setdefault(canonical_id(image["id"]), image)
        if _file_name(first) != _file_name(image):
            raise InputError(
                f"In {path}, {_file_name(first)} and {_file_name(image)} share the image "
                f"id {image['id']}, so their annotations cannot be told apart. Give each its own."
            )
        if first is not image:
            problems["an image is listed twice, and used once"].append(image["id"])
    return [by_id[key] for key in sorted(by_id, key=lambda key: (isinstance(key, str), key))]


def _categories(
    path: Path, entries: list[Record], used: set[Id], problems: Problems
) -> tuple[list[Category], dict[Id, int]]:
    by_name: dict[str, Category] = {}
    names: dict[Id, str] = {}
    has_children = any(entry.get("supercategory") != "none" for entry in entries)
    for entry in entries:
        key = canonical_id(entry["id"])
        name = unicodedata.normalize("NFC", str(entry["name"]).strip())
        parent = has_children and entry.get("supercategory") == "none"  # as Roboflow writes it
        placeholder = parent or re.fullmatch(r"[\W_]*(background|bg)[\W_]*", name.lower())
        if key == 0 and key not in used and placeholder and len(entries) > 1:
            problems["an unused placeholder category is left out"].append(key)
            continue
        if names.get(key, name) != name:
            raise InputError(
                f"In {path}, {names[key]!r} and {name!r} share the category id {key}. "
                "Give each its own."
            )
        if key in names:
            problems["a category is listed twice, and used once"].append(key)
        elif name in by_name:
            problems["a category has the name of another; they are one class"].append(key)
        names[key] = name
        by_name.setdefault(name, Category(entry["id"], name))
    index = {name: i for i, name in enumerate(by_name)}
    return list(by_name.values()), {key: index[name] for key, name in names.items()}


def _listed(
    path: Path, objects: list[Record], indices: dict[str, NDArray[np.int64]], problems: Problems
) -> NDArray[np.bool_]:
    """Tell which annotations have an image and a category, given their index of each, or -1."""
    kept = np.ones(len(objects), bool)
    for name, index in indices.items():
        for lost in np.flatnonzero(kept & (index < 0)):
            problem = f"an annotation's {name} is not listed; it is dropped"
            problems[problem].append(objects[lost]["id"])
        kept &= index >= 0
    if kept.sum() < len(kept) / 2:
        raise InputError(
            f"{(~kept).sum()} of the {len(kept)} annotations in {path} lack an image_id and a "
            "category_id that the file lists. Export it again, with its images and categories."
        )
    return kept


def _shapes(
    records: list[Record], packed: Segmentations, problems: Problems
) -> tuple[Segmentations, NDArray[np.float64]]:
    places = [record.get("segmentation", 0) for record in records]
    masks, faults = packed.finish(places)
    for index, problem in faults:
        problems[problem].append(records[index]["id"])
    boxes = np.full((len(records), 4), math.nan)
    with suppress(ValueError):  # Nearly every file has four numbers throughout.
        if (plain := np.array([x.get("bbox") for x in records])).dtype.kind in "if":
            boxes = plain.astype(np.float64).reshape(boxes.shape)
    for index in np.flatnonzero(~(np.abs(boxes).sum(1) < 1e9)).tolist():
        record = records[index]
        if (box := as_box(record.get("bbox"))) is None:
            problems["a bbox is not four numbers; the mask's is used"].append(record["id"])
            x1, y1, x2, y2 = masks.extent(index).tolist()
            box = [x1, y1, x2 - x1, y2 - y1]
        elif str in map(type, record["bbox"]):
            problems["a bbox holds text; it is read as numbers"].append(record["id"])
        boxes[index] = box
    return masks, boxes


def _file_name(image: Record) -> str:
    return str(image.get("file_name") or image.get("path") or image.get("coco_url") or "")


def _size(path: Path, image: Record, problems: Problems) -> tuple[int, int]:
    height, width = as_number(image.get("height")), as_number(image.get("width"))
    if not (1 <= height < math.inf and 1 <= width < math.inf):
        problems["an image has no width and height; its file's are used"].append(image["id"])
        return 0, 0
    if problem := size_problem((round(height), round(width))):
        raise InputError(f"In {path}, image {image['id']} {problem}")
    return round(height), round(width)


def _flag(value: Any) -> bool:
    return bool(value) and (as_number(value) > 0 or str(value).lower() in ("true", "yes"))
