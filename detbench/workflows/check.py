"""`detbench check`: reads data sets as training would, decodes every image, and describes them."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detbench import outputs
from detbench.assembly.resolve import follow_images
from detbench.config.node import Config
from detbench.data.annotations.box_checks import check_boxes, check_crowds, usable_boxes
from detbench.data.annotations.table import Annotations
from detbench.data.build import build_batch_maker, build_sampler, build_training_set
from detbench.data.dataset import Dataset, attach_images
from detbench.data.readers import read_annotations
from detbench.data.sources.catalog import locate
from detbench.data.survey import anchor_fit, note_shared_images, usable_masks
from detbench.errors import InputError, some
from detbench.modeling.build import build_anchors
from detbench.report.samples import draw_samples, sample_paths

Findings = dict[str, Any]
"""One data set's part of `detbench check --json`."""

_MIN_OBJECTS_PER_CLASS = 10
_MAX_CLASSES_NAMED = 20


class _OpenedSet(NamedTuple):
    spec: str  # as the user wrote it
    dataset: Dataset
    image_faults: list[str]  # Training refuses a data set that has any.


def check_data(
    cfg: Config, specs: list[str], pictures: Path | None, *, max_ids: int
) -> list[Findings]:
    """Describe a training set, and then each test set.

    Args:
        pictures: the folder for pictures of training samples. Without one, no image is opened.
        max_ids: how many records each problem names.
    """
    if pictures is not None:
        outputs.claim(sample_paths(pictures))
    training, *tests = [_open(cfg, spec, with_pixels=pictures is not None) for spec in specs]
    note_shared_images([training.dataset], [test.dataset for test in tests], by_content=True)
    first = _describe_training_set(cfg, training, pictures, max_ids)
    trained_classes = _object_counts(first)
    return [first, *(_describe_test_set(test, trained_classes, max_ids) for test in tests)]


def _open(cfg: Config, spec: str, *, with_pixels: bool) -> _OpenedSet:
    location = locate(spec)
    data = read_annotations(location, cfg.DATASETS.OBJECT_FIELDS)
    if not len(data.boxes):
        raise InputError(f"{data.path} has no annotations. Export it again, with its labels.")
    faults: list[str] = []
    if with_pixels:
        dataset, faults = attach_images(location, data, decode=True)
    else:
        no_files = np.zeros(len(data.sizes), "S1")
        dataset = Dataset(location.name, data, no_files, np.zeros(len(no_files), bool))
    check_boxes(data)
    check_crowds(data, as_objects=cfg.DATASETS.CROWDS_AS_OBJECTS)
    return _OpenedSet(spec, dataset, faults)


def _describe_training_set(
    cfg: Config, opened: _OpenedSet, pictures: Path | None, max_ids: int
) -> Findings:
    findings = _count(opened)
    advice = []
    counts = _object_counts(findings)
    rare = [name for name, count in counts.items() if count < _MIN_OBJECTS_PER_CLASS]
    if rare:
        advice.append(
            f"These classes have under {_MIN_OBJECTS_PER_CLASS} objects: "
            f"{some(rare, _MAX_CLASSES_NAMED)}."
        )
    if opened.dataset.annotations.sizes.all():
        folder = None if opened.image_faults else pictures
        as_trained, training_advice = _view_as_trained(cfg, opened.dataset, folder)
        findings |= as_trained
        advice += training_advice
    findings["problems"] = _problems(opened, max_ids) + advice
    return findings


def _describe_test_set(
    opened: _OpenedSet, trained_classes: dict[str, int], max_ids: int
) -> Findings:
    findings = _count(opened)
    findings["problems"] = _problems(opened, max_ids)
    untrained = [name for name in _object_counts(findings) if name not in trained_classes]
    if untrained:
        names = some(untrained, _MAX_CLASSES_NAMED)
        findings["problems"].append(f"No training object has these classes: {names}.")
    return findings


def _problems(opened: _OpenedSet, max_ids: int) -> list[str]:
    """List the problems noted so far. Counting and viewing the data note some, so they go first."""
    return opened.image_faults + opened.dataset.annotations.describe_problems(max_ids)


def _count(opened: _OpenedSet) -> Findings:
    data = opened.dataset.annotations
    classes = _count_by_class(data)
    objects_per_image = np.diff(data.first_object)
    return {
        "data_set": opened.spec,
        **data.listed_counts,
        "usable_boxes": int(usable_boxes(data).sum()),
        "usable_masks": int(usable_masks(data).sum()),
        "iscrowd": int(data.crowd.sum()),
        "images_without_objects": int((objects_per_image == 0).sum()),
        "most_objects": int(objects_per_image.max()),
        "category_names": list(classes),
        "classes": classes,
        "usable": not opened.image_faults,
    }


def _count_by_class(data: Annotations) -> dict[str, dict[str, int]]:
    """Count each class's usable objects and their images, in the order of the category ids."""
    usable = usable_boxes(data)
    image_of_object = data.image_of_object
    numbers_before_text = sorted(data.class_of_id, key=lambda key: (isinstance(key, str), key))
    counts = {}
    for category_id in numbers_before_text:
        index = data.class_of_id[category_id]
        images = image_of_object[usable & (data.classes == index)]
        name = data.categories[index].name
        counts[name] = {"objects": len(images), "images": len(np.unique(images))}
    return counts


def _object_counts(findings: Findings) -> dict[str, int]:
    """Return the number of objects of each class that has any."""
    classes = findings["classes"]
    return {name: counts["objects"] for name, counts in classes.items() if counts["objects"]}


def _view_as_trained(
    cfg: Config, dataset: Dataset, pictures: Path | None
) -> tuple[Findings, list[str]]:
    """Look at the data through the config's sizes, anchors and augmentation.

    Returns:
        Further findings, and advice. That includes any reason why training would refuse the data.
    """
    cfg = follow_images(cfg, [dataset])
    training_set = build_training_set(cfg, [dataset], dataset.annotations.names)
    advice = []
    try:
        training_set.check()
    except InputError as refusal:
        advice.append(str(refusal))
    if not training_set.object_counts.any():
        return {}, advice
    sampler = build_sampler(cfg, training_set)
    fit = anchor_fit(training_set, sampler, build_anchors(cfg).shapes())
    if fit.advice:
        advice.append(fit.advice)
    findings: Findings = {
        "object_sizes": fit.object_sizes,
        "anchor_sizes": fit.anchor_sizes,
        "without_anchor": fit.unfit_share,
    }
    if pictures:
        one_by_one = replace(sampler, batch_size=1, canvases=())
        draw_samples(build_batch_maker(cfg, training_set), one_by_one.plans(), pictures)
        findings["pictures"] = str(pictures)
    return findings, advice
