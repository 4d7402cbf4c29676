"""Turns a data set's name into its annotation file and image folder."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from detbench.errors import InputError, suggest
from detbench.files import checked_path
from detbench.registry import DATASETS, LEGACY_CATALOG

# year, split, and the split whose folder holds its images
_COCO_SPLITS = (
    (2017, "train", "train"),
    (2017, "val", "val"),
    (2014, "train", "train"),
    (2014, "val", "val"),
    (2014, "minival", "val"),
    (2014, "valminusminival", "val"),
)
_VOC_SPLITS = ((2007, "train"), (2007, "val"), (2007, "test"), (2012, "train"), (2012, "val"))
# maskrcnn-benchmark's data sets that are not in COCO's format
_NATIVE_NAME = re.compile(r"voc_20\d\d_[a-z]+|cityscapes_(poly|mask)_instance_[a-z]+")


def _built_in_catalog() -> dict[str, tuple[str, str]]:
    catalog = {}
    for name_prefix, file_prefix in (("", "instances"), ("keypoints_", "person_keypoints")):
        for year, split, image_split in _COCO_SPLITS:
            catalog[f"{name_prefix}coco_{year}_{split}"] = (
                f"coco/annotations/{file_prefix}_{split}{year}.json",
                f"coco/{image_split}{year}",
            )
    for year, split in _VOC_SPLITS:
        catalog[f"voc_{year}_{split}_cocostyle"] = (
            f"voc/VOC{year}/Annotations/pascal_{split}{year}.json",
            f"voc/VOC{year}/JPEGImages",
        )
    for split in ("train", "val", "test"):
        catalog[f"cityscapes_fine_instanceonly_seg_{split}_cocostyle"] = (
            f"cityscapes/annotations/instancesonly_filtered_gtFine_{split}.json",
            "cityscapes/images",
        )
    return catalog


CATALOG = _built_in_catalog()
"""Maps a name to (annotation file, image folder), both under $DETBENCH_DATA or ./datasets."""


class Location(NamedTuple):
    """Where a data set's labels and images are."""

    name: str  # also names the folder for its results
    file: Path
    image_dir: Path | None  # None: somewhere beside the file
    content: Any = None  # a COCO dict from a plug-in; `file` then only names it in messages

    @staticmethod
    def of(file: Path) -> "Location":
        """Locate an annotation file whose images lie beside it."""
        return Location(file.stem, file, image_dir=None)


def locate(spec: str) -> Location:
    """Locate a data set, given as a name, as `FILE.json` or as `FILE.json::IMAGE_DIR`.

    A name is looked up among the plug-ins', then in the legacy catalog, then in the built-in one.
    """
    if spec in DATASETS:
        return _locate_registered(spec)
    legacy_entry = None if ".json" in spec.lower() else LEGACY_CATALOG.get("DatasetCatalog", spec)
    if legacy_entry and legacy_entry["factory"] == "COCODataset":
        arguments = legacy_entry["args"]
        return Location(spec, Path(arguments["ann_file"]), Path(arguments["root"]))
    if spec in CATALOG:
        return _locate_built_in(spec)

    file_name, _, image_dir = spec.partition("::")
    file = checked_path(file_name, "annotation file")
    if file.suffix.lower() == ".json" or file.is_file():
        folder = checked_path(image_dir, "image folder") if image_dir else None
        return Location(file.stem, file, folder)
    if legacy_entry or _NATIVE_NAME.fullmatch(spec):
        raise _native_format_error(spec)
    raise InputError(
        f"The data set {spec!r} is neither in the catalog nor a COCO file."
        f"{suggest(spec, [*CATALOG, *DATASETS])} Give your own as FILE.json or "
        "FILE.json::IMAGE_DIR, or list its plug-in in PLUGINS."
    )


def is_missing_builtin(spec: str) -> bool:
    """Tell whether this is a built-in name whose data is not on this machine."""
    is_user_defined = spec in DATASETS or LEGACY_CATALOG.get("DatasetCatalog", spec)
    if is_user_defined or spec not in CATALOG:
        return False
    relative_file, _ = CATALOG[spec]
    return not (_data_root() / relative_file).is_file()


def _locate_registered(name: str) -> Location:
    result = DATASETS[name]()
    if not isinstance(result, tuple) or len(result) != 2:
        raise InputError(f"The data set {name} must return (annotations, image folder).")
    annotations, image_dir = result
    if isinstance(annotations, dict):
        return Location(name, Path(name), Path(image_dir), content=annotations)
    return Location(name, Path(annotations), Path(image_dir))


def _locate_built_in(name: str) -> Location:
    relative_file, relative_image_dir = CATALOG[name]
    file = _data_root() / relative_file
    image_dir = _data_root() / relative_image_dir
    if is_missing_builtin(name):
        top_folder = Path(relative_file).parts[0]
        raise InputError(
            f"The data set {name} needs {file}, which does not exist. Put it there, with the "
            f"images in {image_dir}; or set DETBENCH_DATA to the folder that holds {top_folder}/; "
            "or give your own data as DATASETS.TRAIN FILE.json DATASETS.TEST FILE.json."
        )
    return Location(name, file, image_dir)


def _native_format_error(name: str) -> InputError:
    coco_name = re.sub("(poly|mask)_instance", "fine_instanceonly_seg", name) + "_cocostyle"
    fix = f"Use {coco_name}" if coco_name in CATALOG else "Convert it"
    return InputError(
        f"The data set {name} needs a native loader, such as VOC's or Cityscapes', and detbench "
        f"reads only COCO's format. {fix}, or register the data set with @DATASETS.register."
    )


def _data_root() -> Path:
    return Path(os.environ.get("DETBENCH_DATA") or "datasets").expanduser()
