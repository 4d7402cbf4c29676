"""Stop requests and time limits."""

import math
import signal
import time
from contextlib import suppress

import pytest
from support.helpers import python

from detbench import distributed
from detbench.runtime import signals, time_limit


@pytest.mark.parametrize(("step_seconds", "polls"), [(0.01, 14), (0.25, 51), (5, 200)])
def test_a_stop_is_seen_within_a_second_or_a_step(step_seconds, polls, monkeypatch):
    clock, asked_at = [0.0], []

    def all_reduce_max(numbers):
        asked_at.append(clock[0])
        return numbers

    monkeypatch.setattr(signals.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(distributed, "all_reduce_max", all_reduce_max)
    request = signals.StopRequest(math.inf)
    for _ in range(200):
        clock[0] += step_seconds
        assert request.poll(20) == (None, False)
    assert len(asked_at) == pytest.approx(polls, abs=1)

    request.receive(signal.SIGTERM, None)
    sent_at = clock[0]
    while True:
        clock[0] += step_seconds
        if request.poll(20) == (signal.SIGTERM, False):
            break
    assert clock[0] - sent_at <= max(1, step_seconds)


def test_an_interruption_that_is_swallowed_comes_again(monkeypatch):
    def work():
        with suppress(TimeoutError):
            time.sleep(20)
        time.sleep(20)

    monkeypatch.setattr(time_limit, "_REPEAT_SECONDS", 0.5)
    with pytest.raises(TimeoutError), time_limit.time_limit(0.5, "Capturing", ""):
        work()


STUCK = """
import signal, time
from detbench.runtime import time_limit

time_limit._GRACE_SECONDS = 0.1
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGALRM})  # as inside a driver
with time_limit.time_limit(0.1, "Capturing", "Turn it off."):
    time.sleep(100)
"""


def test_work_that_cannot_be_interrupted_ends_the_process():
    assert "Capturing took over 0.1 s, and cannot be" in python("-c", STUCK, status=3)
