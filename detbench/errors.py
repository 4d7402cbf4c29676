"""The failures that the command line reports without a traceback, and their exit status."""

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
