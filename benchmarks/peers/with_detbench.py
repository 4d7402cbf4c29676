"""detbench's side of the comparison. run.py adds training by the real command."""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import timing
import torch.distributed as dist

import detbench
from detbench.config.resolve import resolve
from detbench.data.build import build_datasets
from detbench.device import choose_device
from detbench.engine.setup import set_up
from detbench.engine.step import Step
from detbench.engine.tester import run_tests
from detbench.inference.build import build_inference


class Detbench:
    version = f"detbench {detbench.__version__}"

    def __init__(self, job: Any) -> None:
        self.folder = tempfile.TemporaryDirectory()
        cfg = resolve(
            detbench.load_config(job.config, [*job.overrides, "OUTPUT_DIR", self.folder.name])
        )
        self.run = set_up(cfg, choose_device(timing.DEVICE), None, testing=False)
        self.dtype = self.run.step.objective.dtype
        self.detector = build_inference(self.run.cfg, self.run.model, self.dtype)

    def batches(self) -> Iterator[Any]:
        return ([x.to(self.run.model.device) for x in parts] for parts in self.run.feed.steps(0, 4))

    def step(self, batch: Any) -> None:
        self.run.step(batch, lr=0)

    def join(self) -> None:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        self.run.step = Step(self.run.step.objective, self.run.step.solver)

    def evaluate(self) -> float:
        _, datasets = build_datasets(self.run.cfg, train=False, test=True)
        scores = run_tests(self.run.cfg, self.run.model, self.dtype, self.run.classes, datasets)
        return scores["test"]["segm"]["AP"]

    def predict(self, image: np.ndarray) -> object:
        return self.detector(self.detector.resizer([image]))


if __name__ == "__main__":
    timing.main(Detbench)
