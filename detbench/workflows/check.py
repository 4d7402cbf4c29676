"""`detbench check`: reads data sets as training would, decodes every image, and describes them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detbench.config.node import Config
from detbench.data.annotations.box_checks import check_boxes, check_crowds, usable_boxes
from detbench.data.build import build_batch_maker, build_sampler, build_training_set
from detbench.data.catalog import locate
from detbench.data.dataset import Dataset, with_images
from detbench.data.readers import read_annotations
from detbench.data.survey import anchor_fit, note_shared_images, usable_masks
from detbench.errors import InputError, some
from detbench.modeling.build import build_anchors
from detbench.report.samples import draw_samples

_RARE = 10  # objects


def check_data(
    cfg: Config, specs: list[str], pictures: Path | None, *, max_ids: int
) -> list[dict[str, Any]]:
    """Describe a training set, and then each test set. Without `pictures`, no image is opened."""
    datasets, faults = zip(*(_open(cfg, x, bool(pictures)) for x in specs), strict=True)
    findings, train = list[dict[str, Any]](), datasets[0]
    note_shared_images([train], list(datasets[1:]), by_content=True)
    for spec, dataset, unusable in zip(specs, datasets, faults, strict=True):
        data = dataset.annotations
        found = {"data_set": spec, **_counts(dataset), "usable": not unusable}
        if dataset is train:
            found |= _as_trained(cfg, dataset, None if unusable else pictures)
            rare = [name for name, x in found["classes"].items() if 0 < x["objects"] < _RARE]
            advice = [f"These classes have under {_RARE} objects: {some(rare, 20)}."] * bool(rare)
            advice += found.pop("advice", [])
        else:
            learnt = {name for name, x in findings[0]["classes"].items() if x["objects"]}
            new = [k for k, x in found["classes"].items() if x["objects"] and k not in learnt]
            advice = [f"No training object has these classes: {some(new, 20)}."] * bool(new)
        findings.append(found | {"problems": unusable + data.describe_problems(max_ids) + advice})
    return findings


def _open(cfg: Config, spec: str, images: bool) -> tuple[Dataset, list[str]]:
    location = locate(spec)
    data = read_annotations(location, cfg.DATASETS.OBJECT_FIELDS)
    if not len(data.boxes):
        raise InputError(f"{data.path} has no annotations. Export it again, with its labels.")
    dataset, faults = Dataset(location.name, data, np.zeros(len(data.sizes), "S1")), list[str]()
    if images:
        dataset, faults = with_images(location, data, decode=True)
    check_boxes(data)
    check_crowds(data, as_objects=cfg.DATASETS.CROWDS_AS_OBJECTS)
    return dataset, faults


def _counts(dataset: Dataset) -> dict[str, Any]:
    data = dataset.annotations
    usable, owner, classes = usable_boxes(data), data.image_of_object, {}
    for key in sorted(data.class_of_id, key=lambda x: (isinstance(x, str), x)):
        images = owner[usable & (data.classes == data.class_of_id[key])]
        name = data.categories[data.class_of_id[key]].name
        classes[name] = {"objects": len(images), "images": len(np.unique(images))}
    return data.listed | {
        "usable_boxes": int(usable.sum()),
        "usable_masks": int(usable_masks(data).sum()),
        "iscrowd": int(data.crowd.sum()),
        "images_without_objects": int((np.diff(data.first_object) == 0).sum()),
        "most_objects": int(np.diff(data.first_object).max()),
        "category_names": list(classes),
        "classes": classes,
    }


def _as_trained(cfg: Config, dataset: Dataset, pictures: Path | None) -> dict[str, Any]:
    """Look at the data through the config's sizes, anchors and augmentation."""
    if not dataset.annotations.sizes.all():
        return {}
    examples, advice = build_training_set(cfg, [dataset], dataset.annotations.names), []
    try:
        examples.check()
    except InputError as error:
        advice.append(str(error))
    if not examples.object_counts.any():
        return {}
    sampler = build_sampler(cfg, examples)
    fit = anchor_fit(examples, sampler, build_anchors(cfg).shapes())
    found: dict[str, Any] = {"object_sizes": fit.objects, "anchor_sizes": fit.anchors}
    found["without_anchor"] = fit.poor
    if pictures:
        single = replace(sampler, batch_size=1, canvases=())
        draw_samples(build_batch_maker(cfg, examples), single.plans(), pictures)
    found["advice"] = advice + [fit.advice] * bool(fit.advice)
    return found | ({"pictures": str(pictures)} if pictures else {})
