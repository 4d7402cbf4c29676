"""The log and the progress bars. Only rank 0 writes either."""

import logging
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from rich import progress
from rich.console import Console

from detbench import distributed, outputs
from detbench.terminal import encodable, one_line, printable, say

log = logging.getLogger("detbench")
_FORMAT = logging.Formatter("%(asctime)s %(name)s %(levelname)s: %(message)s")
_LOG_SECONDS = 10  # between two lines of progress


class Transcript(logging.Handler):
    """Prints the log and, once `path` is set, appends it to that file.

    Earlier lines wait in memory, so that a command that refuses its input writes no file.
    A record with `file_only` set is not printed.
    """

    def __init__(self, *, to_stderr: bool) -> None:
        super().__init__()
        self.to_stderr = to_stderr
        self.path: Path | None = None
        self._unsaved_lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if distributed.rank() > 0:
            return
        line = _FORMAT.format(record)
        self._unsaved_lines.append(line)
        if not getattr(record, "file_only", False):
            use_stderr = self.to_stderr or record.levelno >= logging.WARNING
            say(line, to_stderr=use_stderr)
        if self.path:
            text = "".join(f"{unsaved}\n" for unsaved in self._unsaved_lines)
            outputs.append(self.path, printable(text).encode())
            self._unsaved_lines.clear()


@contextmanager
def transcript(*, to_stderr: bool = False) -> Iterator[Transcript]:
    """Show the log while a command runs. Set the result's `path` to append it to a file too."""
    handler = Transcript(to_stderr=to_stderr)
    previous_level = log.level
    previous_propagate = log.propagate
    log.addHandler(handler)
    log.setLevel(log.level or logging.INFO)
    log.propagate = False
    try:
        yield handler
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)
        log.propagate = previous_propagate


class ProgressBar:
    """Shows progress and an ETA on a terminal. When the output is piped, it shows no bar.

    Args:
        total: the number of steps, or None if it is unknown.
        done: the steps already taken.
        bytes: show the steps as the size of a download.
        logged: where the output is piped, log the progress now and then.
    """

    def __init__(
        self,
        title: str,
        total: int | None,
        *,
        done: int = 0,
        bytes: bool = False,
        logged: bool = False,
    ) -> None:
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn() if bytes else progress.MofNCompleteColumn(),
            progress.TextColumn("ETA"),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.fields[note]}", markup=False),
            console=Console(soft_wrap=True),
            transient=True,
            refresh_per_second=2,
            redirect_stderr=sys.stderr.isatty(),
            disable=distributed.rank() > 0 or not sys.stdout.isatty(),
        )
        title = encodable(one_line(title), sys.stdout)
        self._task = self._bar.add_task(title, total=total, completed=done, note="")
        self._next_line = time.monotonic() + _LOG_SECONDS if logged else math.inf

    def __enter__(self) -> "ProgressBar":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, steps: int = 1) -> None:
        self._bar.advance(self._task, steps)
        if self._bar.disable and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _LOG_SECONDS
            (task,) = self._bar.tasks
            eta = timedelta(seconds=task.time_remaining) if task.time_remaining else "unknown"
            log.info(f"{task.description}: {task.completed} of {task.total}, eta: {eta}")

    def note(self, text: str) -> None:
        """Set the text to the right of the bar."""
        self._bar.update(self._task, note=text)
