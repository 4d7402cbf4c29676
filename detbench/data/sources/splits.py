"""Finds the training, validation and test splits of a data set."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TypeVar

from detbench.console import log
from detbench.data.images.formats import IMAGE_SUFFIXES
from detbench.data.readers.common.export import Export
from detbench.data.readers.common.folder import ExportFolder
from detbench.data.readers.common.image_index import path_parts, stem_of
from detbench.data.readers.common.labels import LabelledImage, Labels
from detbench.data.readers.common.lists import is_image_list, read_lines
from detbench.data.readers.common.splits import (
    OTHER,
    SPLITS,
    TEST,
    TRAIN,
    VAL,
    split_of_name,
    split_of_path,
)
from detbench.data.readers.yolo import label_folder_of
from detbench.data.sources.catalog import Location
from detbench.data.sources.recognise import COCO, recognise
from detbench.data.sources.translate import Translation
from detbench.errors import InputError, some
from detbench.files import garbage_collection_paused

Item = TypeVar("Item")

WHOLE = ""  # the split of a data set that has none


def find_splits(location: Location) -> list[Location]:
    """Return a data set's parts. If `location.split` names one, return that as the whole."""
    if location.content is not None or not (location.file.is_dir() or location.file.is_file()):
        return [location]  # A pipe can be read only once, and so only as COCO.
    if is_image_list(location.file.name):
        location = _export_of_list(location)
    export = _export_of(location)
    with garbage_collection_paused():
        recognised = recognise(export)
        if recognised.format == COCO:
            parts = [location] if export.file else _coco_splits(location, recognised.files)
        else:
            parts = _translated_splits(location, export, recognised.labels)
    return _only_requested(location, parts)


def for_training(parts: list[Location]) -> list[Location]:
    return _first_found(parts, (WHOLE, TRAIN)) or parts


def for_validation(parts: list[Location]) -> list[Location]:
    """Return the validation split, or else the test split, or else nothing."""
    has_training_split = bool(_first_found(parts, (TRAIN,)))
    return _first_found(parts, (VAL, TEST)) if has_training_split else []


def for_testing(parts: list[Location]) -> list[Location]:
    return _first_found(parts, (VAL, TEST)) or parts


def _first_found(parts: list[Location], splits: tuple[str, ...]) -> list[Location]:
    for split in splits:
        if found := [part for part in parts if part.split == split]:
            return found
    return []


def _export_of(location: Location) -> Export:
    """YOLO's users name a split by its folder of images, which has its labels elsewhere."""
    export = Export(location.file, location.image_dir)
    if export.file or export.image_dir or export.folder.files(".txt", ".json", ".xml"):
        return export
    image_folder = os.path.abspath(export.root)
    label_folder = label_folder_of(image_folder)
    if label_folder != image_folder and os.path.isdir(label_folder):
        return Export(Path(label_folder), export.root)
    return export


def _export_of_list(location: Location) -> Location:
    """A list such as ImageSets/Main/val.txt stands for one split of the export around it."""
    folder = Path(os.path.abspath(location.file)).parent
    if folder.parent.name == "ImageSets":
        folder = folder.parent.parent
    stem = location.file.stem.lower()
    split = stem if stem == "trainval" else split_of_name(stem)
    return location._replace(name=f"{folder.name}_{split}", file=folder, split=split or WHOLE)


def _only_requested(location: Location, parts: list[Location]) -> list[Location]:
    if location.split == WHOLE:
        return parts
    wanted = (TRAIN, VAL) if location.split == "trainval" else (location.split,)
    chosen = [part for part in parts if part.split in wanted and part is not location]
    if not chosen:
        present = some(dict.fromkeys(x.split for x in parts if x.split and x is not location))
        if not present:
            raise InputError(f"{location.file} has no splits. Name it without one, to use it all.")
        raise InputError(
            f"{location.file} has no split called {location.split}; it has {present}. "
            "Name one of its splits, or none."
        )
    if len(chosen) == 1:
        return [chosen[0]._replace(name=location.name, split=WHOLE)]
    return [part._replace(split=WHOLE) for part in chosen]


def _part(location: Location, split: str) -> Location:
    name = location.name if split == WHOLE else f"{location.name}_{split}"
    return location._replace(name=name, split=split)


def _group(items: Iterable[Item], split_of: Callable[[Item], str | None]) -> dict[str, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[split_of(item) or OTHER].append(item)
    return groups


def _settled(groups: dict[str, list[Item]]) -> dict[str, list[Item]]:
    """Put the splits in order, or return none if nothing is set aside.

    A lone `train` may be a class's folder. Without one, all that is in no split is trained on.
    """
    groups = {split: items for split, items in groups.items() if items}
    if len(groups) < 2 or not groups.keys() & {VAL, TEST}:
        return {}
    if TRAIN not in groups and OTHER in groups:
        groups[TRAIN] = groups.pop(OTHER)
    return {split: groups[split] for split in (*SPLITS, OTHER) if split in groups}


# COCO


def _coco_splits(location: Location, files: list[Path]) -> list[Location]:
    # COCO's own folder has its people once more, with keypoints.
    files = [file for file in files if not file.name.startswith("person_keypoints_")] or files
    groups = _group(files, lambda file: split_of_path(file.relative_to(location.file).parts))
    parts = []
    for split, members in (_settled(groups) or {WHOLE: files}).items():
        if split != OTHER and len(members) > 1 and not _are_batches(members):
            raise InputError(
                f"{location.file} has several COCO files for the same data: {some(members)}. Name "
                "the one to use, or give several as a tuple."
            )
        if split != OTHER and len(members) > 1:
            log.warning(f"These COCO files in {location.file} are used together: {some(members)}.")
        parts += [_part(location, split)._replace(file=x, folder=location.file) for x in members]
    return parts


def _are_batches(files: list[Path]) -> bool:
    """Files that each have a folder with images label different ones. Others may be versions."""
    folders = {file.parent for file in files}
    return len(folders) == len(files) and all(
        ExportFolder(folder).files(*IMAGE_SUFFIXES) for folder in folders
    )


# The other formats


def _translated_splits(location: Location, export: Export, labels: Labels) -> list[Location]:
    export.images.find_all(labels.images)
    _note_unlabelled_images(export, labels)
    translation = Translation(export, labels)
    groups = (
        _with_the_rest(labels.splits, labels.images)
        or _settled(_group(labels.images, partial(_split_of_label_file, export)))
        or _with_the_rest(_listed_splits(export, labels.images), labels.images)
        or _settled(_group(labels.images, partial(_split_of_image_file, export)))
        or {WHOLE: labels.images}
    )
    parts: list[Location] = []
    for split, images in groups.items():
        translate = partial(translation.records, images, with_general_notes=not parts)
        parts.append(_part(location, split)._replace(translate=translate))
    return parts


def _note_unlabelled_images(export: Export, labels: Labels) -> None:
    labelled = {image.file for image in labels.images if image.file}
    for file in export.images.in_folders({os.path.dirname(file) for file in labelled}):
        if file not in labelled and len(labels.images) > 1:
            problem = "an image lies among the labelled ones, but has no labels; it is left out"
            labels.notes.append((problem, os.path.basename(file)))


def _with_the_rest(
    splits: dict[str, list[LabelledImage]], images: list[LabelledImage]
) -> dict[str, list[LabelledImage]]:
    """Complete the splits that an export declares. They may overlap."""
    listed = {image for members in splits.values() for image in members}
    return _settled({**splits, OTHER: [image for image in images if image not in listed]})


def _split_of_label_file(export: Export, image: LabelledImage) -> str | None:
    """A file's own name counts only if it is not its image's, which may be train_01.jpg."""
    if export.file and export.file == image.label_file:
        return None
    *folders, name = path_parts(os.path.relpath(image.label_file, export.root))
    is_per_image = any(stem_of(path_parts(x)[-1]) in stem_of(name) for x in image.names)
    return split_of_path(folders if is_per_image else [*folders, name])


def _split_of_image_file(export: Export, image: LabelledImage) -> str | None:
    root = export.image_dir or export.root
    name = os.path.relpath(image.file, root) if image.file else image.names[0]
    return split_of_path(path_parts(name)[:-1][-2:])


def _listed_splits(export: Export, images: list[LabelledImage]) -> dict[str, list[LabelledImage]]:
    """Read lists such as train.txt. Pascal VOC has a set for each task; take the fullest."""
    if export.file and export.file == images[0].label_file:
        return {}
    by_stem = _group(images, lambda image: stem_of(path_parts(image.file or image.names[0])[-1]))
    lists_of_task: dict[str, dict[str, list[LabelledImage]]] = defaultdict(dict)
    for file in map(Path, filter(is_image_list, export.folder.files(".txt"))):
        stems = [stem_of(path_parts(line)[-1]) for line in read_lines(file) if line]
        members = [image for stem in dict.fromkeys(stems) for image in by_stem.get(stem, ())]
        name = "trainval" if file.stem.lower() == "trainval" else split_of_name(file.stem)
        lists_of_task[file.parent.name].setdefault(name or OTHER, []).extend(members)
    lists = max(lists_of_task.values(), key=lambda x: len(set().union(*x.values())), default={})
    set_aside = {*lists.get(TRAIN, ()), *lists.get(VAL, ())}
    rest = [image for image in lists.pop("trainval", ()) if image not in set_aside]
    lists[TRAIN] = lists.get(TRAIN) or rest
    return lists
