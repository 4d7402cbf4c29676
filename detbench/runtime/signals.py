"""Lets SIGTERM, Ctrl-C and the time limit end a run between two steps, on all ranks at once."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from detbench import distributed
from detbench.errors import Stopped

_ECHO = 2.0  # Within so many seconds, a second Ctrl-C is the launcher passing on the first.
_POLL_MICROSECONDS = 1_000_000


class StopRequest:
    def __init__(self, deadline: float) -> None:
        self._signal, self._since, self._at_once, self._deadline = 0, 0.0, False, deadline
        self._period = 1  # in steps
        self._steps_since_poll = 0
        self._polled_at = time.monotonic()

    def poll(self, longest_period: int) -> tuple[int, bool]:
        """Return the signal that any rank has received, or 0, and whether time is up on any.

        All ranks must call it after each step. They ask each other about once a second, and at
        least every `longest_period` steps: torchrun kills a rank 30 s after its signal.
        """
        self._steps_since_poll += 1
        if self._steps_since_poll < self._period:
            return 0, False
        now = time.monotonic()
        step_microseconds = int(1e6 * (now - self._polled_at) / self._steps_since_poll)
        own = [self._signal, now > self._deadline, step_microseconds]
        number, late, slowest = distributed.all_reduce_max(own)
        # A GPU takes the first steps into its queue at once, so the period grows gradually.
        fitting = _POLL_MICROSECONDS // max(slowest, 1)
        self._period = max(1, min(fitting, 2 * self._period, longest_period))
        self._steps_since_poll = 0
        self._polled_at = now
        return number, bool(late)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Mark long work, such as an evaluation, before which everything was saved."""
        self._at_once = True
        try:
            if self._signal:
                raise Stopped(self._signal)
            yield
        finally:
            self._at_once = False

    def receive(self, number: int, frame: FrameType | None) -> None:
        if self._at_once:
            self._at_once = False
            raise Stopped(number)
        if not self._signal:
            self._signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO:
            raise KeyboardInterrupt


@contextmanager
def stop_requests(deadline: float) -> Iterator[StopRequest]:
    request, handles = StopRequest(deadline), threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if handles else ()
    before = {number: signal.signal(number, request.receive) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
