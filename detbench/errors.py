"""The failures that the command line reports without a traceback, and their exit status."""

import os
import signal
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Self

from detbench.terminal import one_line, say

_SIGNAL_STATUS_BASE = 128  # By the shells' convention, signal n gives the exit status 128 + n.
_MIN_SIMILARITY = 0.6  # of a suggestion to the misspelt name


class DetbenchError(Exception):
    """A failure whose message gives the cause and the fix."""

    exit_status = 1

    def with_notes_of(self, cause: BaseException) -> Self:
        """Take over the notes of the exception that this one explains."""
        for note in getattr(cause, "__notes__", ()):
            self.add_note(note)
        return self

    def with_notes(self) -> str:
        """Return the message, followed by what was done about the failure."""
        return " ".join([str(self), *getattr(self, "__notes__", ())])


class InputError(DetbenchError, ValueError):
    """A config, a data set, a weights file or an argument is wrong."""

    exit_status = 2


class TrainingError(DetbenchError):
    """Training cannot go on."""

    exit_status = 3


class RunFailed(TrainingError):
    """Training diverged or died, so its present weights are worth nothing."""


class PeerError(DetbenchError):
    """Another rank has failed, or is late or gone."""

    def __init__(self, message: str, exit_status: int = TrainingError.exit_status) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class Mismatch(Exception):
    """The fast mode's results differ from the plain mode's. Whoever catches it falls back."""


class Stopped(DetbenchError):
    """The command has stopped cleanly on the signal with this number."""

    def __init__(
        self, number: int, advice: str = "The same command resumes from the last checkpoint."
    ) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. {advice}".rstrip())
        self.exit_status = _SIGNAL_STATUS_BASE + number


def show(error: DetbenchError) -> None:
    """Print an error to stderr."""
    stopped_by_signal = error.exit_status > _SIGNAL_STATUS_BASE
    message = error.with_notes()
    line = f"detbench: {message}" if stopped_by_signal else f"detbench: error: {message}"
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        line = f"[rank {os.environ.get('RANK')}] {line}"
    say(line, to_stderr=True)


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the nearest known name, or "" if none is near."""
    by_upper = {candidate.upper(): candidate for candidate in known}
    nearest = get_close_matches(name.upper(), by_upper, n=1, cutoff=_MIN_SIMILARITY)
    return f" Did you mean {by_upper[nearest[0]]}?" if nearest else ""


def some(items: Iterable[object], limit: int = 5) -> str:
    """List the first few items, and count the rest."""
    texts = [str(item) for item in items]
    listed = one_line(", ".join(texts[:limit]))
    if len(texts) > limit:
        return f"{listed} and {len(texts) - limit} more"
    return listed


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, or its type's name if it has none."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
