"""Turns a file's category entries into classes."""

import re
import unicodedata
from pathlib import Path

from detbench.data.annotations.table import Category
from detbench.data.annotations.values import Id, Problems, Record, canonical_id
from detbench.data.limits import MAX_CLASSES
from detbench.errors import InputError

_BACKGROUND_NAME = re.compile(r"[\W_]*(background|bg)[\W_]*")


def read_categories(
    path: Path, entries: list[Record], used_ids: set[Id], problems: Problems
) -> tuple[list[Category], dict[Id, int]]:
    """Return one category for each distinct name, and the index among them of each category id.

    Some tools list a placeholder with id 0. It is left out, unless an annotation uses it.
    """
    category_of_name: dict[str, Category] = {}
    name_of_id: dict[Id, str] = {}
    # Roboflow's placeholder is the parent of the real classes, and has the supercategory "none".
    has_hierarchy = any(entry.get("supercategory") != "none" for entry in entries)
    for entry in entries:
        category_id = canonical_id(entry["id"])
        name = unicodedata.normalize("NFC", str(entry["name"]).strip())
        if category_id == 0 and category_id not in used_ids and len(entries) > 1:
            is_parent = has_hierarchy and entry.get("supercategory") == "none"
            if is_parent or _BACKGROUND_NAME.fullmatch(name.lower()):
                problems["an unused placeholder category is left out"].append(category_id)
                continue
        if category_id in name_of_id:
            if name_of_id[category_id] != name:
                raise InputError(
                    f"In {path}, {name_of_id[category_id]!r} and {name!r} share the category id "
                    f"{category_id}. Give each its own."
                )
            problems["a category is listed twice, and used once"].append(category_id)
        elif name in category_of_name:
            problems["a category has the name of another; they are one class"].append(category_id)
        name_of_id[category_id] = name
        category_of_name.setdefault(name, Category(entry["id"], name))
    if len(category_of_name) > MAX_CLASSES:
        raise InputError(
            f"{path} has {len(category_of_name):,} categories, and the limit is {MAX_CLASSES:,}. "
            "Remove those that are not used, or merge some."
        )

    class_of_name = {name: index for index, name in enumerate(category_of_name)}
    class_of_id = {category_id: class_of_name[name] for category_id, name in name_of_id.items()}
    return list(category_of_name.values()), class_of_id


def names_as_listed(
    entries: list[Record], categories: list[Category], class_of_id: dict[Id, int]
) -> list[str]:
    """Return the class name of every entry, or "" for a placeholder."""
    names = []
    for entry in entries:
        index = class_of_id.get(canonical_id(entry["id"]))
        names.append("" if index is None else categories[index].name)
    return names
