"""Runs a function ahead of time in worker processes, and yields its results in order."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch.utils import data

from detbench.data.loader.handover import Receiver, Sender
from detbench.errors import InputError

Task = TypeVar("Task")

Result = TypeVar("Result")

_TASKS_PER_WORKER = 2  # that are asked for ahead of time

# Only a NUM_WORKERS that the user chose can exceed the cores, as for a slow network drive.
warnings.filterwarnings("ignore", "This DataLoader will create")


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
