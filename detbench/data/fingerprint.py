"""Identifies data sets by their labels, whatever their paths, ids, order and formatting."""

import hashlib
from collections.abc import Iterable

from detbench.data.annotations.table import Annotations
from detbench.data.dataset import Dataset


def fingerprint(datasets: list[Dataset]) -> str:
    """Return a hash that changes only if the images' sizes or their objects do."""
    return _hash_in_any_order(_of_dataset(dataset.annotations) for dataset in datasets)


def _of_dataset(annotations: Annotations) -> str:
    return _hash_in_any_order(_of_image(annotations, x) for x in range(len(annotations.sizes)))


def _of_image(annotations: Annotations, image: int) -> str:
    size = annotations.size(image)
    parts = [repr(size)]
    for index in annotations.objects(image).tolist():
        labels = (
            annotations.categories[annotations.classes[index]].name,
            bool(annotations.crowd[index]),
            annotations.boxes[index].tolist(),
            annotations.masks.to_coco(index, size),
            annotations.keypoints[index].tolist(),
        )
        parts.append(ascii(labels))
    return _hash_in_any_order(parts)


def _hash_in_any_order(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(parts)).encode()).hexdigest()
