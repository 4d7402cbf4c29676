"""Counts the cores that this process may use, and its share of them among the ranks."""

import os
import socket
from collections import Counter
from fractions import Fraction

from detbench import distributed


def usable_cores() -> set[int]:
    """Return the numbers of the cores on which this process is allowed to run."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def share_of_cores() -> int:
    """Count this rank's cores, dividing each among the ranks that may use it. Call on all ranks.

    A launcher may bind each rank to cores of its own, a few ranks to one socket, or none at all.
    """
    host = socket.gethostname()
    own = usable_cores()
    users: Counter[int] = Counter()
    for their_host, their_cores in distributed.gather((host, own)):
        if their_host == host:
            users.update(their_cores)
    return max(1, int(sum(Fraction(1, users[core]) for core in own)))
