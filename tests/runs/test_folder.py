"""The lock on a run's folder."""

import errno
import fcntl
import os

import pytest
from support.helpers import saved

from detbench.errors import InputError
from detbench.runs.folder import run_folder


def make_flock_fail(monkeypatch, number):
    """Return the list in which each attempt to lock is noted."""
    attempts = []

    def flock(descriptor, operation):
        attempts.append(operation)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    return attempts


def test_a_folder_serves_one_run_at_a_time(folder):
    with run_folder(folder), pytest.raises(InputError, match="right now"), run_folder(folder):
        pass
    with run_folder(folder) as second:
        assert second.path.is_dir()


@pytest.mark.parametrize("name", ["ENOSYS", "ENOLCK", "EOPNOTSUPP", "EINVAL"])
def test_a_run_trains_and_resumes_on_a_file_system_without_locks(name, train, folder, monkeypatch):
    attempts = make_flock_fail(monkeypatch, getattr(errno, name))
    train({"SOLVER.MAX_ITER": 1})
    assert attempts
    assert "Resuming" in train({"SOLVER.MAX_ITER": 2}).out
    assert saved(folder)["iteration"] == 2


def test_without_locks_a_killed_run_does_not_block_the_next(folder, monkeypatch):
    make_flock_fail(monkeypatch, errno.ENOSYS)
    with run_folder(folder) as first, run_folder(folder) as second:
        assert first.path == second.path


def test_other_errors_of_the_lock_are_not_hidden(folder, monkeypatch):
    make_flock_fail(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)), run_folder(folder):
        pass
