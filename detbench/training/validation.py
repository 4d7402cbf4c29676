"""Evaluates during a run: AP, the loss on unseen images, the best checkpoint and the report."""

from collections import defaultdict
from statistics import fmean
from typing import Any

import torch

from detbench import distributed
from detbench.console import log
from detbench.data.augmentation import ColourJitter
from detbench.data.build import build_training_set, workers_for_one_pass
from detbench.data.dataset import Dataset
from detbench.data.loader.batches import BatchMaker
from detbench.data.loader.prefetch import prefetch
from detbench.data.sampler import BatchPlan, Placement, SamplePlan
from detbench.files import append_json, read_json_lines
from detbench.inference.build import build_resizer
from detbench.modeling.packing import weights_packed
from detbench.norms.state import in_mode
from detbench.report.page import write_report
from detbench.runs.checkpointer import Checkpointer
from detbench.runs.tensorboard import to_tensorboard
from detbench.workflows.evaluate import Scores, run_tests
from detbench.workflows.setup import Run

_LOSS_IMAGES = 200  # spread over each test set, and the same each time
_TRACKED = ("AP", "AP50", "AP75", "AR@100", "AR@1000")


class Validation:
    def __init__(self, run: Run, saver: Checkpointer) -> None:
        self.run, self.saver, self.file = run, saver, saver.folder / "validation.jsonl"
        self._iteration, self._scores = -1, Scores()

    def __call__(self, iteration: int) -> Scores:
        """All ranks must call it together. At the same iteration again, it only answers."""
        run = self.run
        if iteration == self._iteration or not run.test_sets:
            return self._scores
        scores = run_tests(run.cfg, run.model, run.classes, run.test_sets)
        aps = [
            x["AP" if "AP" in x else "AR@100"] for tasks in scores.values() for x in tasks.values()
        ]
        self.saver.save_if_best(iteration, fmean([x for x in aps if x >= 0] or [0]))
        for dataset in run.test_sets:
            losses = validation_losses(run, dataset)
            log.info(f"On {dataset.name}: " + "  ".join(f"{k}: {x:.4f}" for k, x in losses.items()))
            record = {"iteration": iteration, "data_set": dataset.name, **losses}
            for task, figures in scores[dataset.name].items():
                record |= {f"{task}_{name}": x for name, x in figures.items() if name in _TRACKED}
            if distributed.rank() == 0:
                append_json(self.file, record)
                to_tensorboard(self.saver.folder, dataset.name, record)
        self._iteration, self._scores = iteration, scores
        self.report()
        return scores

    def was_done(self, iteration: int) -> bool:
        done = any(x["iteration"] == iteration for x in read_json_lines(self.file))
        return distributed.gather(done)[0]

    def stalled(self, iteration: int) -> bool:
        """Tell whether `EARLY_STOP` evaluations have brought no gain. AP 0 is a slow start."""
        solver, best = self.run.cfg.SOLVER, self.saver.best
        patience = solver.EARLY_STOP * solver.TEST_PERIOD
        return best.score > 0 and 0 < patience <= iteration - best.iteration

    def report(self) -> None:
        if distributed.rank() == 0:
            lines = read_json_lines(self.file)
            last = lines[-1]["iteration"] if lines else 0
            names = dict.fromkeys(x["data_set"] for x in lines if x["iteration"] == last)
            write_report(self.saver.folder, list(self._scores or names), f"step {last}")


@torch.no_grad()
def validation_losses(run: Run, dataset: Dataset) -> dict[str, float]:
    """Return the training losses in eval mode, at the test size and without augmentation."""
    cfg, objective, resizer = run.cfg, run.step.objective, build_resizer(run.cfg)
    classes = dataset.annotations.names if run.model.is_rpn_only else run.classes
    examples, plans = build_training_set(cfg, [dataset], classes), []
    if cfg.MODEL.KEYPOINT_ON and not examples.mirror:
        return {}
    for image in range(0, len(examples), -(-len(examples) // _LOSS_IMAGES) or 1):
        size = tuple(examples.sizes[image].tolist())
        view = SamplePlan.of(
            Placement(image, resizer.size(size)), examples.object_counts[image], image
        )
        plans.append(BatchPlan([view], resizer.canvas(size), max(1, examples.object_counts[image])))
    make = BatchMaker(examples, ColourJitter())
    own, rows = plans[distributed.rank() :: distributed.world_size()], list[Any]()
    workers = workers_for_one_pass(
        cfg, examples.sizes[[plan.samples[0].sources[0].image for plan in own]]
    )
    with in_mode(run.model, training=False), weights_packed(run.model):
        for batch in prefetch(make, own, workers=workers, pin=False):
            terms = objective.plain(batch.to(objective.device))
            rows += zip(terms.names, terms.totals.tolist(), terms.counts.tolist(), strict=True)
    totals, counts = defaultdict[str, float](float), defaultdict[str, float](float)
    for name, total, count in (row for share in distributed.gather(rows) for row in share):
        totals[name], counts[name] = totals[name] + total, counts[name] + count
    losses = {k: x / max(counts[k], 1) for k, x in totals.items() if k.startswith("loss_")}
    return {"loss": sum(losses.values(), 0.0), **losses}
