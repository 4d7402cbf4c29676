"""No run is lost: stopped, killed or short of disk, it goes on as if nothing had happened."""

import os
import random
import resource
import signal
import sys

import pytest
import torch
from support.comparisons import assert_identical
from support.families import LEAN_VIT, MODERN
from support.helpers import STATEFUL, TRAIN_NET, logged, saved, torchrun
from support.processes import Job, kill_at_random

pytestmark = pytest.mark.slow

linux = pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")
BUSY = {"SOLVER.MAX_ITER": 10**6, "DATALOADER.NUM_WORKERS": 1}


@linux
@pytest.mark.parametrize(
    "more",
    [
        pytest.param(MODERN, marks=pytest.mark.long),
        pytest.param(LEAN_VIT | {"INPUT.HUE": 0}, marks=pytest.mark.long, id="stored features"),
        {},
    ],
)
def test_killed_at_random_moments_it_ends_bit_for_bit_alike(
    more, train, arguments, folder, tmp_path
):
    settings = (
        STATEFUL
        | more
        | {
            "SOLVER.MAX_ITER": 60,
            "SOLVER.CHECKPOINT_PERIOD": 2,
            "DATALOADER.NUM_WORKERS": 1,
        }
    )
    simplest = {"DATALOADER.NUM_WORKERS": 0, "DATALOADER.FEATURE_STORE_GIB": 0}
    train(settings | simplest | {"OUTPUT_DIR": tmp_path / "whole"})
    command, moments = [TRAIN_NET, "--skip-test", *arguments(settings)], random.Random(0)
    for inside_a_save in (False, True, False):
        kill_at_random(command, folder, tmp_path, moments, inside_a_save=inside_a_save)
    assert "Resuming" in train(settings).out
    assert_identical(folder, tmp_path / "whole")
    assert not list(folder.glob("*.partial"))


@linux
@pytest.mark.parametrize(
    ("launcher", "number", "whom"),
    [
        ("python", signal.SIGTERM, "everyone"),
        ("nproc", signal.SIGINT, "group"),
        ("nproc", signal.SIGTERM, "rank 1"),
        ("nproc", signal.SIGTERM, "launcher"),
        ("torchrun", signal.SIGTERM, "launcher"),
    ],
)
def test_a_signal_saves_and_stops_every_rank(
    launcher, number, whom, arguments, train, folder, tmp_path
):
    start = {
        "python": [TRAIN_NET],
        "nproc": [TRAIN_NET, "--nproc", 2],
        "torchrun": [*torchrun(2), TRAIN_NET],
    }
    with Job([*start[launcher], *arguments(BUSY)], tmp_path) as job:
        job.wait_for("iter: 3 ")
        assert "right now" in train(BUSY, status=2).err  # A second live run is refused.
        targets = {
            "everyone": job.members(),
            "group": [-job.process.pid],
            "launcher": [job.process.pid],
        }
        for pid in targets.get(whom) or [job.rank(1)]:
            os.kill(pid, number)
        status = job.end(within=30)
    assert job.output.count(f"Stopped by {number.name}") == (1 if launcher == "python" else 2)
    assert launcher == "torchrun" or (status == 128 + number and "Traceback" not in job.output)
    assert (
        torch.load((folder / "last_checkpoint").read_text())["iteration"]
        == logged(folder)[-1]["iteration"]
    )


@linux
def test_a_full_disk_stops_every_rank_and_spares_the_last_checkpoint(
    train, arguments, folder, tmp_path
):
    train()
    before = (folder / "model_final.pth").read_bytes()

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)

    with Job(
        [TRAIN_NET, "--nproc", 2, *arguments({"SOLVER.MAX_ITER": 6})],
        tmp_path,
        preexec_fn=fill_disk,
    ) as job:
        assert job.end() == 3
    assert "[rank 0] detbench: error: The disk that holds OUTPUT_DIR is full" in job.output
    assert "[rank 1] detbench: error: Rank 0 stopped: The disk" in job.output
    assert "Traceback" not in job.output
    assert (folder / "model_final.pth").read_bytes() == before
    assert not list(folder.glob("*.partial"))


SLOW_DISK = """
import os, time
sync = os.fsync

def slow_sync(descriptor):
    if ".model_" in os.readlink(f"/proc/self/fd/{descriptor}"):
        time.sleep(8)
    sync(descriptor)

os.fsync = slow_sync
"""


@linux
def test_a_signal_does_not_cut_a_slow_save_short(arguments, folder, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_DISK)
    with Job(
        [TRAIN_NET, "--nproc", 2, *arguments({"PLUGINS": tmp_path / "slow.py"})], tmp_path
    ) as job:
        job.wait_until(lambda: any(folder.glob(".model_final*")))
        job.process.terminate()
        assert job.end(within=30) == 143
    assert saved(folder)["iteration"] == 4


@linux
def test_a_full_shared_memory_is_an_error_and_no_hang(train, monkeypatch):
    def share_memory_(tensor):
        raise RuntimeError("unable to allocate shared memory(shm): No space left on device")

    monkeypatch.setattr(torch.Tensor, "share_memory_", share_memory_)
    assert "/dev/shm" in train({"DATALOADER.NUM_WORKERS": 1}, status=3).err
