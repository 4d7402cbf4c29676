"""The failures that the command line reports without a traceback, and their exit status."""

import os
import signal
import sys
from collections.abc import Iterable
from difflib import get_close_matches


class DetbenchError(Exception):
    """A failure whose message gives the cause and the fix."""

    exit_status = 1


class InputError(DetbenchError, ValueError):
    """A config, a data set, a weights file or an argument is wrong."""

    exit_status = 2


class TrainingError(DetbenchError):
    """Training diverged or died."""

    exit_status = 3


class PeerError(DetbenchError):
    """Another rank has failed, or is late or gone."""

    def __init__(self, message: str, exit_status: int = TrainingError.exit_status) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class Mismatch(Exception):
    """The fast way computes something else than the plain way. Its caller falls back."""


class Stopped(DetbenchError):
    """A signal asked the run to stop, and it has."""

    def __init__(self, number: int) -> None:
        name = signal.Signals(number).name
        super().__init__(f"Stopped by {name}. The same command resumes from the last checkpoint.")
        self.exit_status = 128 + number


def show(error: DetbenchError) -> None:
    """Print in one write, so that the lines of several ranks do not mix."""
    rank = f"[rank {os.environ.get('RANK')}] " if int(os.environ.get("WORLD_SIZE", 1)) > 1 else ""
    sys.stderr.write(f"{rank}detbench: {'' if error.exit_status > 128 else 'error: '}{error}\n")
    sys.stderr.flush()


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the nearest known name, or "" if none is near."""
    by_upper = {k.upper(): k for k in known}
    nearest = get_close_matches(name.upper(), by_upper, n=1, cutoff=0.6)
    return f" Did you mean {by_upper[nearest[0]]}?" if nearest else ""


def some(items: Iterable[object], limit: int = 5) -> str:
    """List the first few items, and count the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def first_line(error: BaseException) -> str:
    """Return a library's exception as one line, to quote as the cause in ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
