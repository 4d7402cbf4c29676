"""Whatever ends a run after a good step, that step is saved, and the run goes on from it."""

import os
import shutil
import signal
import sys

import pytest
from support.comparisons import assert_identical
from support.helpers import STATEFUL, TRAIN_NET, logged, saved
from support.processes import Job

from detbench.data.dataset import Dataset
from detbench.errors import InputError
from detbench.modeling.roi_heads.heads import RoIHeads
from detbench.training.solver.solver import Solver

linux = pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")


def fail_at_call(monkeypatch, owner, name, number, error):
    original = getattr(owner, name)
    calls = []

    def failing(*arguments, **options):
        calls.append(None)
        if len(calls) == number:
            raise error
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)


def newest(folder):
    return saved(folder, (folder / "last_checkpoint").read_text())["iteration"]


@pytest.mark.parametrize(
    ("owner", "name", "call", "error", "status"),
    [
        # Four sample pictures and two steps of two images come before.
        (Dataset, "read", 9, InputError("The image is gone."), 2),
        # The backbone's batch norms have already seen the third batch.
        (RoIHeads, "forward", 3, MemoryError(), 3),
    ],
)
def test_a_resumed_run_equals_one_that_never_failed(
    owner, name, call, error, status, train, folder, tmp_path, monkeypatch
):
    train(STATEFUL | {"OUTPUT_DIR": tmp_path / "whole"})
    fail_at_call(monkeypatch, owner, name, call, error)
    assert "Step 2 is saved" in train(STATEFUL, status=status).err
    assert "Step 2 is saved" in (folder / "log.txt").read_text()
    assert "at iteration 2" in train(STATEFUL).out
    assert_identical(folder, tmp_path / "whole")


def test_a_bug_keeps_its_traceback_and_loses_no_step(train, folder, monkeypatch):
    fail_at_call(monkeypatch, RoIHeads, "forward", 3, ZeroDivisionError())
    with pytest.raises(ZeroDivisionError, match="Step 2 is saved"):
        train()
    assert newest(folder) == 2


def test_half_updated_weights_are_not_saved(train, folder, monkeypatch):
    fail_at_call(monkeypatch, Solver, "update", 3, MemoryError())
    assert "is saved" not in train(status=3).err
    assert not list(folder.glob("*.pth"))


@linux
@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("loss", ["image", "worker"])
def test_a_lost_image_or_worker_saves_first(loss, ranks, arguments, shapes, folder, tmp_path):
    data = shutil.copytree(shapes.parent, tmp_path / "data")
    settings = {
        "DATASETS.TRAIN": data / shapes.name,
        "SOLVER.MAX_ITER": 10**6,
        "DATALOADER.NUM_WORKERS": 1,
    }
    with Job([TRAIN_NET, "--skip-test", "--nproc", ranks, *arguments(settings)], tmp_path) as job:
        job.wait_for("iter: 3 ")
        if loss == "image":
            (data / "shapes" / "0002.jpg").unlink()
        else:
            last_rank = job.rank(1) if ranks == 2 else job.process.pid
            with open(f"/proc/{last_rank}/task/{last_rank}/children") as children:
                os.kill(int(children.read().split()[-1]), signal.SIGKILL)
        assert job.end() == (2 if loss == "image" else 3)
    assert ("0002.jpg" if loss == "image" else "A loader process failed") in job.output
    assert "Traceback" not in job.output
    assert newest(folder) == logged(folder)[-1]["iteration"]


@linux
@pytest.mark.slow
def test_closing_the_terminal_saves_first(arguments, folder, tmp_path):
    def as_in_a_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    command = [TRAIN_NET, *arguments({"SOLVER.MAX_ITER": 10**6})]
    with Job(command, tmp_path, preexec_fn=as_in_a_terminal) as job:
        job.wait_for("iter: 3 ")
        job.process.send_signal(signal.SIGHUP)
        assert job.end() == 128 + signal.SIGHUP
    assert newest(folder) == logged(folder)[-1]["iteration"]
