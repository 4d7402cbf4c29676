"""Tells an export's masks from its images, and pairs them."""

import os
import re
from pathlib import Path

from detbench.data.images.formats import IMAGE_SUFFIXES
from detbench.data.readers.common.export import Export
from detbench.data.readers.common.labels import LabelledImage
from detbench.data.readers.common.splits import split_of_name
from detbench.errors import InputError

OBJECT_FOLDER = "SegmentationObject"
_CLASS_FOLDER = "SegmentationClass"

_MASK_FOLDER = re.compile(
    r"(?i)mask|segmentation(class|object)|ground.?truth|instances"
    r"|(\b|_)(gts?|labels?|annotations?)(\b|_)"
)
_MASK_WORD = r"(masks?|seg|segmentation|gt|labels?)"
_MASK_NAME = re.compile(rf"(?i)[_.-]{_MASK_WORD}$|^{_MASK_WORD}[_.-]?(?=\d)|^{_MASK_WORD}[_.-]")
_LAST_WORD = re.compile(r"[_. -][^_. -]*$")
_FOR_VIEWING = re.compile(r"(?i)visuali[sz]|overlay|predict")
_MAX_WORDS_DROPPED = 3


def find_masks(export: Export) -> list[LabelledImage]:
    """Return each mask as the label file of its image. If none has an image, there are no masks."""
    files = [Path(file) for file in _mask_files(export)]
    export.images.remove(files)
    files = [file for file in files if OBJECT_FOLDER in file.parts] or files
    images = [LabelledImage(file, _image_names(file)) for file in files]
    export.images.find_all(images)
    for image in images:
        if not image.file:
            image.names = [image.label_file.stem]  # for the message about it
    if any(image.file for image in images):
        return images
    if images and export.image_dir:
        raise InputError(
            f"{export.path} holds only pictures, and none has an image of its name in "
            f"{export.image_dir}. If they are masks, give them first, as in MASK_DIR::IMAGE_DIR, "
            f"and name them after their images: {files[0].name} needs one such as "
            f"{files[0].stem}.jpg."
        )
    return []


def _mask_files(export: Export) -> list[str]:
    folders_of = {
        file: Path(file).relative_to(export.root).parts[:-1]
        for file in export.folder.files(*IMAGE_SUFFIXES)
    }
    files = [file for file in folders_of if not any(map(_FOR_VIEWING.search, folders_of[file]))]
    files = [file for file in files if not Path(file).stem.endswith("_viz")]  # as LabelMe draws
    root = Path(os.path.abspath(export.root))
    if export.image_dir and not Path(os.path.abspath(export.image_dir)).is_relative_to(root):
        return files
    in_mask_folders = [file for file in files if any(map(_MASK_FOLDER.search, folders_of[file]))]
    named_as_masks = [file for file in files if _MASK_NAME.search(Path(file).stem)]
    return in_mask_folders or named_as_masks or (files if _MASK_FOLDER.search(root.name) else [])


def _image_names(mask: Path) -> list[str]:
    """The image of a_1_mask.png may be a_1 or a. That of a/masks/1.png may be a."""
    stem = mask.stem
    names = [stem, _MASK_NAME.sub("", stem)]
    names += [re.sub(f"(?i){_MASK_WORD}", word, stem) for word in ("image", "img")]
    for _ in range(_MAX_WORDS_DROPPED):
        stem = _LAST_WORD.sub("", stem)
        names.append(stem)
    # Where each image has a folder, its masks' own names are mere numbers.
    owners = [mask.parent.name, mask.parent.parent.name]
    return [name for name in dict.fromkeys(owners + names) if name]


def class_folders(images: list[LabelledImage]) -> dict[Path, str]:
    """Find folders such as masks/cat and masks/dog, and return the class of each."""
    image_stems = {Path(image.file).stem for image in images if image.file}
    class_of_folder = {
        folder: folder.name
        for folder in {image.label_file.parent for image in images}
        if not (_MASK_FOLDER.search(folder.name) or split_of_name(folder.name))
        and folder.name not in image_stems
    }
    return class_of_folder if len(set(class_of_folder.values())) > 1 else {}


def class_mask_of(object_mask: Path) -> Path | None:
    if OBJECT_FOLDER not in object_mask.parts:
        return None
    file = Path(*(_CLASS_FOLDER if part == OBJECT_FOLDER else part for part in object_mask.parts))
    return file if file.is_file() else None
