"""Runs a detector over a data set, on any number of ranks, and scores it."""

import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from detbench import distributed
from detbench.console import ProgressBar, log
from detbench.data.dataset import Dataset
from detbench.data.images import Size
from detbench.data.loader import prefetch
from detbench.errors import InputError, some, suggest
from detbench.evaluation.analysis import analyse
from detbench.evaluation.scoring import Metrics, Result, Scoring
from detbench.files import write_json
from detbench.inference.detect import Detector, Instance, Prepared, Resizer
from detbench.report.drawing import Mark, draw
from detbench.report.tables import ap_table, legacy_summary

_CPU_PIXELS = 2_000_000  # in one batch. On a CPU, a larger one only takes more memory.


def check_test_set(dataset: Dataset, classes: list[str], most_detections: int) -> None:
    """Classes are matched by name, never by their place or id."""
    data = dataset.annotations
    if not set(data.names) & set(classes):
        raise InputError(
            f"No class of {data.path} ({some(data.names)}) is one of the model's "
            f"({some(classes)}). Classes are matched by name: rename them, or test on other data."
        )
    labelled = [data.names[i] for i in sorted(set(data.classes.tolist()))]
    if unknown := [name for name in labelled if name not in classes]:
        log.warning(
            f"The model has no class named {some(unknown)}, so in {data.path} they score 0."
            + suggest(unknown[0], classes)
        )
    if (most := np.diff(data.first_object).max()) > most_detections:
        log.warning(
            f"An image in {data.path} has {most} objects, but at most {most_detections} are "
            "detected and scored. Raise MODEL.ROI_HEADS.DETECTIONS_PER_IMG, and keep "
            "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST well above it."
        )


@dataclass(frozen=True)
class Evaluator:
    detector: Detector
    classes: list[str]
    batch_size: int  # on each rank
    workers: int
    limit: int  # of detections that AP counts

    def __call__(self, dataset: Dataset, folder: Path) -> dict[str, Metrics]:
        """Write results and `metrics.json` into a folder, and return the metrics on every rank."""
        log.info(f"Evaluating {dataset.name}: {len(dataset)} images")
        started = time.perf_counter()
        found = {
            k: x for share in distributed.gather(self._detect(dataset)) for k, x in share.items()
        }
        metrics = {}
        if distributed.rank() == 0:
            metrics = self._score(dataset, found, folder)
            seconds = time.perf_counter() - started
            log.info(f"{dataset.name}, in {seconds:.0f} s:\n{ap_table(metrics)}")
        return distributed.gather(metrics)[0]

    def _score(
        self, dataset: Dataset, found: dict[int, list[Instance]], folder: Path
    ) -> dict[str, Metrics]:
        data, scorings = dataset.annotations, {}
        folder.mkdir(parents=True, exist_ok=True)
        for iou_type, results in self._results(dataset, found).items():
            write_json(folder / f"{iou_type}.json", results)
            if iou_type == "segm" and not data.masks.present().any():
                log.warning(f"{data.path} has no masks, so only boxes are scored.")
            else:
                scorings[iou_type] = Scoring(data, results, iou_type, self.limit)
        write_json(
            folder / "images.json",
            dict(zip(map(str, data.image_ids), data.file_names, strict=True)),
        )
        metrics, analysis = {k: x.metrics() for k, x in scorings.items()}, analyse(scorings)
        write_json(folder / "metrics.json", metrics, indent=2)
        write_json(folder / "analysis.json", analysis)
        log.info(f"Results in {folder}\n{legacy_summary(metrics)}", extra={"file_only": True})
        best = analysis["best_f1"]
        log.info(f"Box F1 is best, {best['f1']:.2f}, at a score threshold of {best['threshold']}")
        for stale in folder.glob("worst_*.jpg"):
            stale.unlink()
        for place, record in enumerate(analysis["worst_images"], 1):
            image = data.image_ids.index(record["image_id"])
            shown = [x for x in found[image] if x.score >= best["threshold"]]
            self._compare(dataset, image, shown).save(folder / f"worst_{place}.jpg")
        return metrics

    def _compare(self, dataset: Dataset, image: int, found: list[Instance]) -> Image.Image:
        """Draw the truth on the left, and the prediction on the right."""
        data, truth = dataset.annotations, []
        for i in data.objects(image):
            name, mask = data.names[data.classes[i]], data.masks.to_rle(i, data.size(image))
            label = self.classes.index(name) + 1 if name in self.classes else 0
            truth.append(
                Mark(label, name + " (crowd)" * bool(data.crowd[i]), None, data.boxes[i], mask)
            )
        named = [x for x in found if x.label <= len(self.classes)]
        ours = [Mark(x.label, self.classes[x.label - 1], *x[1:4]) for x in named]
        pixels = dataset.read(image)
        left, right = (np.asarray(draw(pixels, marks, longest=640)) for marks in (truth, ours))
        return Image.fromarray(np.hstack([left, np.full_like(left[:, :8], 255), right]))

    def _detect(self, dataset: Dataset) -> dict[int, list[Instance]]:
        """Take this rank's turn of the batches, each of which has a single canvas."""
        by_canvas: dict[Size, list[int]] = defaultdict(list)
        for image in range(len(dataset)):
            by_canvas[self.detector.resizer.canvas(dataset.annotations.size(image))].append(image)
        on_gpu, batches = self.detector.model.device.type == "cuda", []
        for (height, width), images in by_canvas.items():
            fitting = self.batch_size if on_gpu else max(1, _CPU_PIXELS // (height * width))
            step = min(self.batch_size, fitting)
            batches += [images[i : i + step] for i in range(0, len(images), step)]
        batches = batches[distributed.rank() :: distributed.world_size()]
        read = _Reader(dataset, self.detector.resizer)
        found: dict[int, list[Instance]] = {}
        with ProgressBar(dataset.name, sum(map(len, batches))) as bar:
            loaded = prefetch(read, batches, workers=self.workers, pin=on_gpu)
            for images, batch in zip(batches, loaded, strict=True):
                found.update(zip(images, self.detector(batch), strict=True))
                bar.advance(len(images))
        return found

    def _results(
        self, dataset: Dataset, found: dict[int, list[Instance]]
    ) -> dict[str, list[Result]]:
        data = dataset.annotations
        by_name = {category.name: category.id for category in data.categories}
        ids = {
            label: by_name[name] for label, name in enumerate(self.classes, 1) if name in by_name
        }
        rows: list[tuple[Result, Instance]] = [
            ({"image_id": data.image_ids[image], "category_id": ids[x.label], "score": x.score}, x)
            for image in range(len(dataset))
            for x in found[image]
            if x.label in ids
        ]
        results = {"bbox": [row | {"bbox": x.bbox} for row, x in rows]}
        if self.detector.model.roi_heads.mask is not None:
            results["segm"] = [row | {"segmentation": x.segmentation} for row, x in rows]
        return results


@dataclass(frozen=True)
class _Reader:
    dataset: Dataset
    resizer: Resizer

    def __call__(self, images: list[int]) -> Prepared:
        return self.resizer([self.dataset.read(image) for image in images])
