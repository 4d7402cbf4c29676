"""Lets a thread read the next item, or write the last one, while the model works on this one.

Each thread is at most one item away, so memory stays constant.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Yield the items, none of which may be None. An error is raised in its item's place."""
    with ThreadPoolExecutor(1, "detbench-reader") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


class OneBehind:
    """Runs tasks in order. A task's error is raised by the next `submit`, or on leaving."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "detbench-writer")
        self._running: Future[None] | None = None

    def __enter__(self) -> "OneBehind":
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        self.wait()

    def submit(self, task: Callable[[], None]) -> None:
        self.wait()
        self._running = self._thread.submit(task)

    def wait(self) -> None:
        running, self._running = self._running, None
        if running:
            running.result()
