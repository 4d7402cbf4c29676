"""Makes batches, in worker processes."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils import data

from detbench import distributed
from detbench.data.handover import Receiver, Sender
from detbench.data.images import stack
from detbench.data.planner import Plan, Planner
from detbench.data.training_set import TrainingSet
from detbench.data.transforms import ColourJitter, transform
from detbench.errors import InputError
from detbench.ops.geometry import Geometry
from detbench.structures import Batch

Task = TypeVar("Task")
Result = TypeVar("Result")

_TASKS_PER_WORKER = 2  # that are asked for ahead of time

# Only a NUM_WORKERS that the user chose can exceed the cores, as for a slow network drive.
warnings.filterwarnings("ignore", "This DataLoader will create")


@dataclass(frozen=True)
class BatchMaker:
    examples: TrainingSet
    jitter: ColourJitter
    geometry: Geometry

    def __call__(self, plan: Plan) -> Batch:
        settings = self.jitter, self.geometry, self.examples.mirror
        shown = [transform(self.examples[view.image], view, *settings) for view in plan.views]
        labels = _pad([x.labels for x in shown], plan.slots)
        return Batch(
            images=torch.from_numpy(stack([x.pixels for x in shown], plan.canvas)),
            sizes=torch.tensor([view.size for view in plan.views]),
            seeds=torch.tensor([view.seed for view in plan.views]),
            boxes=_pad([x.boxes for x in shown], plan.slots),
            labels=labels,
            valid=labels > 0,
            masks=_pad([x.masks for x in shown], plan.slots),
            mask_windows=_pad([x.mask_windows for x in shown], plan.slots).float(),
            keypoints=_pad([x.keypoints for x in shown], plan.slots),
            fields=_pad([x.fields for x in shown], plan.slots),
        )


@dataclass(frozen=True)
class Feed:
    """This rank's share of the training batches."""

    planner: Planner
    make_batch: BatchMaker
    workers: int
    pin: bool
    parts: int = 1  # of each batch, for gradient accumulation

    def __call__(self, start: int, steps: int) -> Iterator[Batch]:
        """Yield the parts of so many batches, one after the other."""
        plans = islice(self.planner.plans(start), steps)
        shares = (self._share(plan, part) for plan in plans for part in range(self.parts))
        return prefetch(self.make_batch, shares, workers=min(self.workers, steps - 1), pin=self.pin)

    def steps(self, start: int, steps: int) -> Iterator[tuple[Batch, ...]]:
        return zip(*[self(start, steps)] * self.parts, strict=True)

    def example(self, plan: Plan) -> Batch:
        return self.make_batch(self._share(plan, 0))

    def _share(self, plan: Plan, part: int) -> Plan:
        """Cut into parts first, so that a part is the same on any number of ranks."""
        return plan.share(part, self.parts).share(distributed.rank(), distributed.world_size())


def _pad(rows: list[NDArray[Any]], slots: int) -> Tensor:
    padded = np.zeros((len(rows), slots, *rows[0].shape[1:]), rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)


def prefetch(
    make: Callable[[Task], Result], tasks: Iterable[Task], *, workers: int, pin: bool
) -> Iterator[Result]:
    """Yield `make(task)`, a named tuple of tensors, for each task, from so many processes."""
    # A slot is written again only after its result and all that were asked for behind it.
    slots = (_TASKS_PER_WORKER + 1) * workers
    loader = data.DataLoader(
        _Job(make, slots),
        batch_size=None,
        sampler=enumerate(tasks),
        num_workers=workers,
        prefetch_factor=_TASKS_PER_WORKER if workers else None,
        pin_memory=pin and not workers,
        worker_init_fn=_answer_only_to_parent,
        generator=torch.Generator(),  # Or it would draw from the caller's.
    )
    receiver = Receiver(pin=pin and torch.accelerator.is_available())
    for result in loader:
        if isinstance(result, InputError):
            raise result
        yield receiver.unpack(result) if workers else result


@dataclass
class _Job(data.Dataset[Any], Generic[Task]):
    """Each worker has its own copy."""

    make: Callable[[Task], Any]
    slots: int
    sender: Sender = field(default_factory=Sender)

    def __getitem__(self, numbered: tuple[int, Task]) -> Any:
        number, task = numbered
        try:
            result = self.make(task)
        except InputError as error:
            return error  # Raised in a worker, it would come back with a traceback in its text.
        worker = data.get_worker_info()
        if worker is None:
            return result
        return self.sender.pack(result, worker.id, number % self.slots)


def _answer_only_to_parent(worker: int) -> None:
    """Outlive a signal to the whole job, so that the rank can save, but never outlive the rank."""
    # A rank that dies while fetching a batch would make the thread that serves it print this.
    report = sys.excepthook
    sys.excepthook = lambda kind, *rest: (
        None if issubclass(kind, EOFError | ConnectionError) else report(kind, *rest)
    )
    if os.name == "posix":
        os.setpgid(0, 0)
    if sys.platform != "linux":
        return
    # Under `forkserver`, the process that asked for this one is not the one that forked it.
    rank, forker = multiprocessing.parent_process(), os.getppid()
    assert rank is not None
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})

    def watch() -> None:
        while os.getppid() == forker and rank.is_alive():
            received = signal.sigtimedwait({signal.SIGTERM}, 0.2)
            if received and received.si_pid == rank.pid:
                break
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
