"""detbench's side of the comparison. run.py adds training by the real command."""

import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import timing
import torch.distributed as dist

import detbench
from detbench.assembly.resolve import resolve
from detbench.data.sources.build import build_datasets
from detbench.evaluation.build import evaluate_model
from detbench.runtime.allocator import freed_memory_kept
from detbench.runtime.device import choose_device, policy_for
from detbench.training.step import Step
from detbench.workflows.setup import set_up


class Detbench:
    version = f"detbench {detbench.__version__}"

    def __init__(self, job: Any) -> None:
        self.folder = tempfile.TemporaryDirectory()
        precision = ["DTYPE", "float32"] if job.setting == "fp32" else []
        overrides = [*job.overrides, *precision, "OUTPUT_DIR", self.folder.name]
        cfg = resolve(detbench.load_config(job.config, overrides))
        self.run = set_up(cfg, policy_for(choose_device(timing.DEVICE)), None, final_test=False)
        self.load_predictor = partial(
            detbench.Predictor, job.weights, threshold=0.05, overrides=precision
        )
        self.predictor: detbench.Predictor | None = None

    def batches(self) -> Iterator[Any]:
        return (
            [x.to(self.run.model.device) for x in parts] for parts in self.run.loader.steps(0, 4)
        )

    def step(self, batch: Any) -> None:
        self.run.step(batch, lr=0)

    def join(self) -> None:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        step = self.run.step
        self.run.step = Step(step.loss_module, step.solver, step.upload)

    def evaluate(self) -> float:
        _, datasets = build_datasets(self.run.cfg, train=False, test=True)
        scores = evaluate_model(self.run.cfg, self.run.model, self.run.classes, datasets)
        return scores["test"]["segm"]["AP"]

    def predict(self, image: np.ndarray) -> object:
        self.predictor = self.predictor or self.load_predictor()
        return self.predictor(image)


if __name__ == "__main__":
    with freed_memory_kept():  # as in the commands
        timing.main(Detbench)
