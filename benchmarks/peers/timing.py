"""Times one library in a process of its own, which need not have detbench."""

import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"


class Library(Protocol):
    version: str

    def batches(self) -> Iterator[Any]:
        """Yield training batches from its own loader, on the device."""

    def step(self, batch: Any) -> None: ...

    def evaluate(self) -> float:
        """Go from the test file to box and mask AP, and return the latter."""

    def predict(self, image: np.ndarray) -> object:
        """Go from an RGB array to boxes and masks on the host."""


def clock() -> float:
    """One CPU thread is timed in CPU seconds, which other work on the machine disturbs less."""
    if GPU:
        torch.cuda.synchronize()
    elif torch.get_num_threads() == 1:
        return time.process_time()
    return time.perf_counter()


def seconds(work: Callable[[], object], times: int) -> list[float]:
    marks = [clock()]
    for _ in range(times):
        work()
        marks.append(clock())
    return np.diff(marks).tolist()


def rates(
    library: Library, batches: Iterator[Any], job: Any, lead: int
) -> tuple[list[float], list[float]]:
    """Return five timings: in images per second, and the percentage spent waiting for data."""
    waited = []

    def take(steps: int) -> None:
        waited.append(0.0)
        for _ in range(steps):
            asked = time.perf_counter()
            batch = next(batches)
            waited[-1] += time.perf_counter() - asked
            library.step(batch)

    take(lead)
    taken = np.array(seconds(lambda: take(job.steps), 5))
    return (job.steps * job.batch / taken).tolist(), (100 * np.array(waited[1:]) / taken).tolist()


def figures(library: Library, job: Any) -> Iterator[tuple[str, list[float]]]:
    stream = library.batches()
    held = [next(stream)]
    library.step(held[0])
    clock()
    yield "start", [time.time() - job.started]
    held += islice(stream, 3)
    yield "step", rates(library, cycle(held), job, lead=8 * GPU)[0]
    join = getattr(library, "join", None)  # Only detbench, which run.py also times end to end.
    if not join:  # The lead uses up what the workers made ahead, and cuDNN meets the shapes.
        timed = rates(library, stream, job, lead=2 * max(job.workers, job.steps * GPU))
        yield from zip(("training", "waiting"), timed, strict=True)
    rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    yield "memory", [(torch.cuda.max_memory_allocated() if GPU else rss) / 2**30]
    if GPU:
        yield "reserved", [torch.cuda.max_memory_reserved() / 2**30]
    if job.images:
        file = json.loads(Path(job.test).read_text())["images"][0]["file_name"]
        image = np.array(Image.open(file).convert("RGB"))
        yield "latency", [1000 * x for x in seconds(lambda: library.predict(image), 12)[2:]]
        scores = []
        taken = seconds(lambda: scores.append(100 * library.evaluate()), 2)
        yield from (("evaluation", [job.images / x for x in taken]), ("ap", scores[:1]))
    if join and GPU:
        join()
        yield "ddp", rates(library, cycle(held), job, lead=8)[0]


def main(make: Callable[[Any], Library]) -> None:
    """Write each figure as it comes, so that a failure loses none of the earlier ones."""
    file = Path(sys.argv[1])
    job = SimpleNamespace(**json.loads(file.read_text()))
    library = make(job)
    name = torch.cuda.get_device_name() if GPU else f"{torch.get_num_threads()} CPU threads"
    found: dict[str, Any] = {"versions": f"{library.version}, torch {torch.__version__}, {name}"}
    for key, values in figures(library, job):
        found[key] = values
        file.with_name("figures.json").write_text(json.dumps(found))


def load_checkpoint(job: Any, *, by_size: bool) -> tuple[dict[str, torch.Tensor], Any]:
    """Return detbench's tensors and config, from which a peer builds the same model.

    A cell's anchors are ordered `by_size` first, as in detectron2, or else by aspect ratio.
    """
    content = torch.load(job.weights, weights_only=True)
    config = json.loads(json.dumps(content["config"]), object_hook=lambda x: SimpleNamespace(**x))
    tensors = {name: x for name, x in content["model"].items() if "cell_anchors" not in name}
    if by_size != (config.MODEL.GEOMETRY == "aligned"):
        ratios = len(config.MODEL.RPN.ASPECT_RATIOS)
        sizes = len(tensors["rpn.head.cls_logits.bias"]) // ratios
        stored = (ratios, sizes, -1) if by_size else (sizes, ratios, -1)
        for name in (x for x in tensors if x.startswith(("rpn.head.cls_", "rpn.head.bbox_"))):
            tensors[name] = tensors[name].unflatten(0, stored).transpose(0, 1).flatten(0, 2)
    return tensors, config
