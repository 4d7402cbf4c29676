"""Turns a data set's name into its annotation file and image folder."""

import os
from pathlib import Path
from typing import NamedTuple

from detbench.errors import InputError, suggest

# name: (annotation file, image folder), under $DETBENCH_DATA or ./datasets
CATALOG = {
    **{
        f"coco_{year}_{split}": (
            f"coco/annotations/instances_{split}{year}.json",
            f"coco/{folder}{year}",
        )
        for year, split, folder in [
            (2017, "train", "train"),
            (2017, "val", "val"),
            (2014, "train", "train"),
            (2014, "val", "val"),
            (2014, "minival", "val"),
            (2014, "valminusminival", "val"),
        ]
    },
    **{
        f"voc_{year}_{split}_cocostyle": (
            f"voc/VOC{year}/Annotations/pascal_{split}{year}.json",
            f"voc/VOC{year}/JPEGImages",
        )
        for year, split in [
            (2007, "train"),
            (2007, "val"),
            (2007, "test"),
            (2012, "train"),
            (2012, "val"),
        ]
    },
    **{
        f"cityscapes_fine_instanceonly_seg_{split}_cocostyle": (
            f"cityscapes/annotations/instancesonly_filtered_gtFine_{split}.json",
            "cityscapes/images",
        )
        for split in ("train", "val", "test")
    },
}


class Location(NamedTuple):
    name: str  # of the folder for its results
    file: Path
    image_dir: Path | None  # None: somewhere beside the file


def locate(spec: str) -> Location:
    """Read a catalog name, `FILE.json` or `FILE.json::IMAGE_DIR`."""
    if spec in CATALOG:
        file, folder = (_root() / part for part in CATALOG[spec])
        if is_absent(spec):
            raise InputError(
                f"The data set {spec} needs {file}, which does not exist. Put it there, with the "
                f"images in {folder}; or set DETBENCH_DATA to the folder that holds "
                f"{file.relative_to(_root()).parts[0]}/; or give your own data as DATASETS.TRAIN "
                "FILE.json DATASETS.TEST FILE.json."
            )
        return Location(spec, file, folder)
    name, _, image_dir = spec.partition("::")
    file = Path(name).expanduser()
    if file.suffix.lower() != ".json" and not file.is_file():
        cocostyle = f"{spec}_cocostyle"
        near = f" Use {cocostyle}." if cocostyle in CATALOG else suggest(spec, CATALOG)
        raise InputError(
            f"The data set {spec!r} is neither in the catalog nor a COCO file.{near} "
            "Give your own as FILE.json or FILE.json::IMAGE_DIR."
        )
    return Location(file.stem, file, Path(image_dir).expanduser() if image_dir else None)


def is_absent(spec: str) -> bool:
    """Tell whether this is a catalog name whose data is not on this machine."""
    return spec in CATALOG and not (_root() / CATALOG[spec][0]).is_file()


def _root() -> Path:
    return Path(os.environ.get("DETBENCH_DATA") or "datasets").expanduser()
