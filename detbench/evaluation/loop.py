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
from detbench.data.images.resize import Size
from detbench.data.loader.prefetch import prefetch
from detbench.errors import InputError, some, suggest
from detbench.evaluation.analysis import analyse
from detbench.evaluation.proposals import proposal_recall
from detbench.evaluation.scoring import Metrics, Result, Scoring, can_score
from detbench.files import write_json
from detbench.inference.pipeline import ImageBatch, InferencePipeline, Instance, Resizer
from detbench.modeling.detector import GeneralizedRCNN
from detbench.report.drawing import Mark, draw
from detbench.report.tables import ap_table, legacy_summary
from detbench.runtime.device import policy_for
from detbench.weights.record import KEYPOINTS

_CPU_PIXELS = 2_000_000  # in one batch. On a CPU, a larger one only takes more memory.


def check_test_set(dataset: Dataset, classes: list[str], model: GeneralizedRCNN) -> None:
    """Classes are matched by name, never by their place or id."""
    data, most_detections = dataset.annotations, model.postprocessor.per_image
    if model.is_rpn_only:
        return
    if "keypoint" in model.heads and (own := len(model.get_parameter(KEYPOINTS))) != (
        len(data.keypoint_names) or own
    ):
        raise InputError(
            f"{data.path} has {len(data.keypoint_names)} keypoints, but the model {own}. Test on "
            "other data."
        )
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
            "detected and scored. Raise MODEL.ROI_HEADS.DETECTIONS_PER_IMG, and keep MODEL.RPN's "
            "TOP_N_TEST keys well above it; for RetinaNet, raise TEST.DETECTIONS_PER_IMG."
        )


@dataclass(frozen=True)
class Evaluator:
    detector: InferencePipeline
    classes: list[str]
    batch_size: int  # on each rank
    workers: int
    limit: int  # of detections that AP counts
    sigmas: tuple[float, ...]  # for OKS

    def __call__(self, dataset: Dataset, folder: Path) -> dict[str, Metrics]:
        """Write results and `metrics.json` into a folder, and return the metrics on every rank."""
        log.info(f"Evaluating {dataset.name}: {len(dataset)} images")
        started = time.perf_counter()
        shares = distributed.gather(self._detect(dataset))
        found = {image: instances for share in shares for image, instances in share.items()}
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
            if can_score(data, iou_type):
                scorings[iou_type] = Scoring(data, results, iou_type, self.limit, self.sigmas, True)
            else:
                log.warning(f"{data.path} has no labels for {iou_type}, so that is not scored.")
        names = zip(map(str, data.image_ids), data.file_names, strict=True)
        write_json(folder / "images.json", dict(names))
        metrics, analysis = {k: x.metrics() for k, x in scorings.items()}, analyse(scorings)
        if self.detector.model.is_rpn_only:
            boxes = [[x.bbox for x in found[image]] for image in range(len(dataset))]
            metrics = {"box_proposal": proposal_recall(data, boxes)}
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
            points = data.keypoints[i] if "keypoint" in self.detector.model.heads else ()
            label = self.classes.index(name) + 1 if name in self.classes else 0
            caption = name + " (crowd)" * bool(data.crowd[i])
            truth.append(Mark(label, caption, None, data.boxes[i], mask, points))
        named = [x for x in found if x.label <= len(self.classes)]
        ours = [x.mark(self.classes[x.label - 1]) for x in named]
        pixels = dataset.read(image)
        left, right = (np.asarray(draw(pixels, marks, longest=640)) for marks in (truth, ours))
        return Image.fromarray(np.hstack([left, np.full_like(left[:, :8], 255), right]))

    def _detect(self, dataset: Dataset) -> dict[int, list[Instance]]:
        """Take this rank's turn of the batches, each of which has a single canvas."""
        by_canvas: dict[Size, list[int]] = defaultdict(list)
        for image in range(len(dataset)):
            by_canvas[self.detector.resizer.canvas(dataset.annotations.size(image))].append(image)
        policy = policy_for(self.detector.model.device)
        batches = []
        for (height, width), images in by_canvas.items():
            step = self.batch_size
            if not policy.queues_work:
                step = min(step, max(1, _CPU_PIXELS // (height * width)))
            batches += [images[i : i + step] for i in range(0, len(images), step)]
        batches = batches[distributed.rank() :: distributed.world_size()]
        read = _Reader(dataset, self.detector.resizer)
        found: dict[int, list[Instance]] = {}
        with ProgressBar(dataset.name, sum(map(len, batches))) as bar:
            loaded = prefetch(read, batches, workers=self.workers, pin=policy.pin_memory)
            for images, batch in zip(batches, loaded, strict=True):
                found.update(zip(images, self.detector(batch), strict=True))
                bar.advance(len(images))
        return found

    def _results(
        self, dataset: Dataset, found: dict[int, list[Instance]]
    ) -> dict[str, list[Result]]:
        data = dataset.annotations
        by_name = {category.name: category.id for category in data.categories}
        ids = {label: by_name[x] for label, x in enumerate(self.classes, 1) if x in by_name}
        rows: list[tuple[Result, Instance]] = [
            ({"image_id": data.image_ids[image], "category_id": ids[x.label], "score": x.score}, x)
            for image in range(len(dataset))
            for x in found[image]
            if x.label in ids
        ]
        results = {"bbox": [row | {"bbox": x.bbox} for row, x in rows]}
        if "mask" in self.detector.model.heads:
            results["segm"] = [row | {"segmentation": x.segmentation} for row, x in rows]
        if "keypoint" in self.detector.model.heads:
            results["keypoints"] = [row | {"keypoints": x.extras["keypoints"]} for row, x in rows]
        return results


@dataclass(frozen=True)
class _Reader:
    dataset: Dataset
    resizer: Resizer

    def __call__(self, images: list[int]) -> ImageBatch:
        return self.resizer([self.dataset.read(image) for image in images])
