"""Bounds the time of work that can hang inside a driver."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from detbench.errors import TrainingError, show

_GRACE_SECONDS = 30.0
# Python ignores an exception that lands in a finalizer, so the alarm is repeated.
_REPEAT_SECONDS = 5.0


@contextmanager
def time_limit(seconds: float, work: str, fix: str) -> Iterator[None]:
    """Raise TimeoutError in work that takes too long.

    Python cannot interrupt a call that is stuck in native code. If the work still has not ended a
    while later, the process ends with a message, which gives the `fix`.
    """
    message = f"{work} took over {seconds:g} s"

    def interrupt(*_: object) -> None:
        raise TimeoutError(message)

    last_words = f"{message}, and cannot be interrupted. {fix}"
    with exit_after(seconds + _GRACE_SECONDS, last_words), ExitStack() as undo:
        if hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread():
            handler = signal.signal(signal.SIGALRM, interrupt)
            timer = signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT_SECONDS)
            undo.callback(signal.setitimer, signal.ITIMER_REAL, *timer)
            undo.callback(signal.signal, signal.SIGALRM, handler)
            undo.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        yield


@contextmanager
def exit_after(seconds: float, message: str) -> Iterator[None]:
    """End the process with an error, unless the block has ended by then."""

    def end_process() -> None:
        error = TrainingError(message)
        show(error)
        os._exit(error.exit_status)

    timer = threading.Timer(seconds, end_process)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
