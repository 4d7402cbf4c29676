"""`detbench convert`: writes a data set in any format as one clean COCO file."""

from pathlib import Path

import numpy as np

from detbench import outputs
from detbench.config.node import Config
from detbench.console import log
from detbench.data.annotations.box_checks import check_boxes, check_crowds
from detbench.data.dataset import Dataset, attach_images, unusable_images_error, without_repeats
from detbench.data.sources.catalog import Location, locate, with_split
from detbench.data.sources.convert import to_coco
from detbench.data.sources.read import read_annotations
from detbench.data.sources.splits import find_splits
from detbench.errors import InputError


def convert(cfg: Config, spec: str, output: Path) -> str:
    """Write all splits of a data set into `output`, and return a line that says what it holds."""
    if output.suffix.lower() != ".json":
        raise InputError(f"--output {output} must end in .json, since it is a COCO file.")
    outputs.claim([output])
    parts = find_splits(locate(spec))
    datasets = without_repeats([_open(cfg, part) for part in parts])
    content = to_coco(datasets, output.parent, cfg.DATASETS.OBJECT_FIELDS)
    outputs.write_bytes(output, outputs.as_labels(content))
    if splits := list(dict.fromkeys(part.split for part in parts if part.split)):
        log.info(
            f"The splits {', '.join(splits)} are now one. To convert one alone, name it as in "
            f"{with_split(spec, splits[0])}"
        )
    counts = ", ".join(f"{len(records)} {name}" for name, records in content.items())
    return f"Wrote {output}: {counts}."


def _open(cfg: Config, part: Location) -> Dataset:
    """Images need not be there, as long as the labels give their sizes."""
    node = cfg.DATASETS
    annotations = read_annotations(part, node.OBJECT_FIELDS)
    dataset, faults = attach_images(part, annotations, decode=False, skip_missing=node.SKIP_MISSING)
    num_absent = int(np.sum(dataset.files == b""))
    if num_absent and dataset.annotations.sizes.all():
        absent = faults.pop(0)  # The first fault lists them.
        log.warning(f"{absent} As it is, the new file lists them too.")
    if faults:
        raise unusable_images_error(annotations.path, faults)
    check_boxes(dataset.annotations)
    check_crowds(dataset.annotations, as_objects=node.CROWDS_AS_OBJECTS)
    dataset.annotations.log_problems()
    return dataset
