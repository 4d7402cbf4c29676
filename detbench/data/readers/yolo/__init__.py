"""Reads YOLO's text files, one for each image, in the layouts of Ultralytics and of Darknet."""

import os
from pathlib import Path

from detbench.data.readers.common.export import Export
from detbench.data.readers.common.folder import ExportFolder
from detbench.data.readers.common.image_index import stem_of
from detbench.data.readers.common.labels import LabelledImage, Labels
from detbench.data.readers.common.lists import class_names, is_list, read_lines
from detbench.data.readers.yolo.description import Description, find_description
from detbench.data.readers.yolo.rows import add_rows, has_rows


def read_yolo(export: Export) -> Labels | None:
    description = find_description(export)
    files = _label_files(export, description)
    if not any(map(has_rows, files)):
        return None
    if not any(export.images.has_stem(file.stem) for file in files):
        export.images.look_around()
    names = description.names or class_names(export)
    labels = Labels([], classes=list(names.values()))
    for file in files:
        # Other text files, such as a README, have neither rows nor an image.
        if export.images.has_stem(file.stem) or has_rows(file):
            image = LabelledImage(file, [file.stem], in_fractions=True)
            add_rows(image, read_lines(file), names, has_keypoints=description.has_keypoints)
            labels.images.append(image)
    export.images.find_all(labels.images)
    _add_backgrounds(labels, export, description)
    labels.splits = _splits(labels.images, description)
    return labels


def _label_files(export: Export, description: Description) -> list[Path]:
    """Prefer the folders that the description names, since others may hold predictions."""
    image_folders = {os.path.dirname(file) for file in description.listed_images()}
    files = []
    for label_folder in sorted({*image_folders, *map(label_folder_of, image_folders)}):
        if os.path.isdir(label_folder):
            listed = ExportFolder(Path(label_folder)).files(".txt")
            files += [file for file in listed if os.path.dirname(file) == label_folder]
    paths = [Path(file) for file in files if not is_list(file)]
    return paths or [Path(file) for file in export.folder.files(".txt") if not is_list(file)]


def label_folder_of(image_folder: str) -> str:
    """By Ultralytics' rule, the last `images` in a path becomes `labels`."""
    before, found, after = (image_folder + os.sep).rpartition(f"{os.sep}images{os.sep}")
    return os.path.normpath(f"{before}{os.sep}labels{os.sep}{after}") if found else image_folder


def _add_backgrounds(labels: Labels, export: Export, description: Description) -> None:
    """In YOLO, an image without a label file shows no object."""
    labelled = {image.file for image in labels.images if image.file}
    folders = {os.path.dirname(file) for file in labelled}
    taken = {(os.path.dirname(file), stem_of(os.path.basename(file))) for file in labelled}
    for file in dict.fromkeys(description.listed_images() or export.images.in_folders(folders)):
        folder, name = os.path.split(file)
        if (folder, stem_of(name)) not in taken:
            image = LabelledImage(Path(file), [name], file=file, has_labels=False)
            image.notes.append("an image has no label file, and counts as background")
            labels.images.append(image)


def _splits(
    images: list[LabelledImage], description: Description
) -> dict[str, list[LabelledImage]]:
    splits = {}
    for split, files in description.images.items():
        listed = set(files)
        # An image that is absent belongs where its label file's neighbours do.
        label_folders = {image.label_file.parent for image in images if image.file in listed}
        splits[split] = [
            image
            for image in images
            if image.file in listed or (not image.file and image.label_file.parent in label_folders)
        ]
    return splits
