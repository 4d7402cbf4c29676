"""Lets a signal or the time limit end a run between two steps, on all ranks at once."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import NamedTuple

from detbench import distributed
from detbench.errors import Stopped

# A second Ctrl-C that comes sooner than this is the launcher passing on the first.
_ECHO_SECONDS = 2.0
_POLL_MICROSECONDS = 1_000_000


class StopStatus(NamedTuple):
    """What any of the ranks has been told."""

    signal: int | None = None
    out_of_time: bool = False


class StopRequest:
    """Remembers a signal until a loop asks for it."""

    def __init__(self, deadline: float) -> None:
        """`deadline` is a time on `time.monotonic`'s clock."""
        self._deadline = deadline
        self.signal: int | None = None
        self._signalled_at = 0.0
        self._interruptible = False
        self._period = 1  # steps between two polls of the other ranks
        self._steps_since_poll = 0
        self._polled_at = time.monotonic()

    def poll(self, max_period: int) -> StopStatus:
        """Tell whether any rank must stop. Call on all ranks after each step.

        The ranks ask each other about once a second, and at least every `max_period` steps,
        because torchrun kills a rank 30 s after its signal.
        """
        self._steps_since_poll += 1
        if self._steps_since_poll < self._period:
            return StopStatus()
        now = time.monotonic()
        step_microseconds = int(1e6 * (now - self._polled_at) / self._steps_since_poll)
        local = [self.signal or 0, now > self._deadline, step_microseconds]
        number, out_of_time, slowest_step = distributed.all_reduce_max(local)
        # A GPU takes the first steps into its queue at once, so the period grows gradually.
        steps_per_poll = _POLL_MICROSECONDS // max(slowest_step, 1)
        self._period = max(1, min(steps_per_poll, 2 * self._period, max_period))
        self._steps_since_poll = 0
        self._polled_at = now
        return StopStatus(number or None, bool(out_of_time))

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a signal raise Stopped at once. This is for long work that follows a save."""
        self._interruptible = True
        try:
            if self.signal is not None:
                raise Stopped(self.signal)
            yield
        finally:
            self._interruptible = False

    def receive(self, number: int, frame: FrameType | None) -> None:
        """Handle a signal. A second Ctrl-C ends the run without saving."""
        if self._interruptible:
            self._interruptible = False
            raise Stopped(number)
        if self.signal is None:
            self.signal = number
            self._signalled_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > _ECHO_SECONDS:
            raise KeyboardInterrupt


def stop_signals() -> list[signal.Signals]:
    """List SIGTERM, Ctrl-C and, unless `nohup` has turned it off, the closing of the terminal."""
    numbers = [signal.SIGTERM, signal.SIGINT]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers


@contextmanager
def stop_requests(deadline: float) -> Iterator[StopRequest]:
    """Catch the signals that ask for a stop within the block, which only the main thread can do."""
    request = StopRequest(deadline)
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                previous_handler = signal.signal(number, request.receive)
                undo.callback(signal.signal, number, previous_handler)
        yield request
