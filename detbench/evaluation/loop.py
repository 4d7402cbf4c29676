"""Runs a detector over a data set, on any number of ranks, and scores it."""

import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from detbench import distributed
from detbench.console import ProgressBar, log
from detbench.data.dataset import Dataset
from detbench.data.images import Size
from detbench.data.loader import prefetch
from detbench.errors import InputError, some
from detbench.evaluation.scoring import Metrics, Result, score
from detbench.files import write_json
from detbench.inference.detect import Detector, Instance, Prepared, Resizer
from detbench.report.tables import ap_table, legacy_summary


def check_classes(dataset: Dataset, classes: list[str]) -> None:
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
            folder.mkdir(parents=True, exist_ok=True)
            for iou_type, results in self._results(dataset, found).items():
                write_json(folder / f"{iou_type}.json", results)
                if iou_type == "segm" and not dataset.annotations.masks.present().any():
                    log.warning(
                        f"{dataset.annotations.path} has no masks, so only boxes are scored."
                    )
                else:
                    metrics[iou_type] = score(
                        dataset.annotations, results, iou_type, limit=self.limit
                    )
            write_json(folder / "metrics.json", metrics, indent=2)
            log.info(f"Results in {folder}\n{legacy_summary(metrics)}", extra={"file_only": True})
            log.info(
                f"{dataset.name}, in {time.perf_counter() - started:.0f} s:\n{ap_table(metrics)}"
            )
        return distributed.gather(metrics)[0]

    def _detect(self, dataset: Dataset) -> dict[int, list[Instance]]:
        """Take this rank's turn of the batches, each of which has a single canvas."""
        by_canvas: dict[Size, list[int]] = defaultdict(list)
        for image in range(len(dataset)):
            by_canvas[self.detector.resizer.canvas(dataset.annotations.size(image))].append(image)
        step = self.batch_size
        batches = [x[i : i + step] for x in by_canvas.values() for i in range(0, len(x), step)]
        batches = batches[distributed.rank() :: distributed.world_size()]
        read, pin = (
            _Reader(dataset, self.detector.resizer),
            self.detector.model.device.type == "cuda",
        )
        found: dict[int, list[Instance]] = {}
        with ProgressBar(dataset.name, sum(map(len, batches))) as bar:
            loaded = prefetch(read, batches, workers=self.workers, pin=pin)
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
