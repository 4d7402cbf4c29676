"""Turns a data set's name into its annotation file and image folder."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from detbench.errors import InputError, suggest
from detbench.registry import DATASETS, LEGACY_CATALOG

# name: (annotation file, image folder), under $DETBENCH_DATA or ./datasets
CATALOG = {
    **{
        f"{prefix}coco_{year}_{split}": (
            f"coco/annotations/{kind}_{split}{year}.json",
            f"coco/{folder}{year}",
        )
        for prefix, kind in (("", "instances"), ("keypoints_", "person_keypoints"))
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
    content: Any = None  # from a plug-in, in place of the file's

    @staticmethod
    def of(file: Path) -> "Location":
        return Location(file.stem, file, None)


def locate(spec: str) -> Location:
    """Read a catalog name, `FILE.json` or `FILE.json::IMAGE_DIR`."""
    if spec in DATASETS:
        if not isinstance(pair := DATASETS[spec](), tuple) or len(pair) != 2:
            raise InputError(f"The data set {spec} must return (annotations, image folder).")
        source, folder = pair
        content = source if isinstance(source, dict) else None
        return Location(spec, Path(source if content is None else spec), Path(folder), content)
    entry = None if ".json" in spec.lower() else LEGACY_CATALOG.get("DatasetCatalog", spec)
    if entry and entry["factory"] == "COCODataset":
        return Location(spec, Path(entry["args"]["ann_file"]), Path(entry["args"]["root"]))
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
        if entry or re.fullmatch(r"voc_20\d\d_[a-z]+|cityscapes_(poly|mask)_instance_[a-z]+", spec):
            style = re.sub("(poly|mask)_instance", "fine_instanceonly_seg", spec) + "_cocostyle"
            near = f" Use {style}, or" if style in CATALOG else " Convert it, or"
            raise InputError(
                f"The data set {spec} needs a native loader, such as VOC's or Cityscapes', and "
                f"detbench reads only COCO's format.{near} register a reader with "
                "@DATASETS.register."
            )
        raise InputError(
            f"The data set {spec!r} is neither in the catalog nor a COCO file."
            f"{suggest(spec, [*CATALOG, *DATASETS])} Give your own as FILE.json or "
            "FILE.json::IMAGE_DIR, or list its plug-in in PLUGINS."
        )
    return Location(file.stem, file, Path(image_dir).expanduser() if image_dir else None)


def is_absent(spec: str) -> bool:
    """Tell whether this is a catalog name whose data is not on this machine."""
    own = spec in DATASETS or LEGACY_CATALOG.get("DatasetCatalog", spec)
    return spec in CATALOG and not own and not (_root() / CATALOG[spec][0]).is_file()


def _root() -> Path:
    return Path(os.environ.get("DETBENCH_DATA") or "datasets").expanduser()
