"""A rank that is late, gone or different is named, and nobody waits for ever."""

import os
import re
import signal
import socket
import sys

import pytest
from support.helpers import TRAIN_NET, read, write
from support.processes import Job

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc"),
]
BUSY = {"SOLVER.MAX_ITER": 10**6, "DATALOADER.NUM_WORKERS": 1}

STALLING_NORM = """
import os, time
from torch import nn
from detbench import NORM_FUNC

def doze(gradient):
    if os.environ["RANK"] == "1" and os.path.exists(__file__ + ".stall"):
        time.sleep(1000)

@NORM_FUNC.register("Stalling")
class Stalling(nn.Identity):
    def forward(self, x):
        x.register_hook(doze)
        return x
"""


def test_a_killed_rank_is_named(arguments, tmp_path):
    with Job([TRAIN_NET, "--nproc", 2, *arguments(BUSY)], tmp_path) as job:
        job.wait_for("iter: 3 ")
        os.kill(job.rank(1), signal.SIGKILL)
        assert job.end(within=30) == 128 + signal.SIGKILL
    assert "[rank 0] detbench: error: Rank 1 is gone" in job.output
    assert "Traceback" not in job.output


def test_a_rank_that_stalls_inside_backward_is_named_with_its_place(arguments, tmp_path):
    (tmp_path / "stall.py").write_text(STALLING_NORM)
    settings = BUSY | {
        "PLUGINS": tmp_path / "stall.py",
        "MODEL.FPN.NORM_FUNC": "Stalling",
        "DISTRIBUTED.TIMEOUT": 10,
    }
    with Job([TRAIN_NET, "--nproc", 2, *arguments(settings)], tmp_path) as job:
        job.wait_for("iter: 3 ")
        (tmp_path / "stall.py.stall").touch()
        assert job.end(within=40) == 3
    assert re.search(r"Rank 0 has waited 1\d s: rank 1 is late, in doze \(stall.py:8\)", job.output)
    assert "Traceback" not in job.output


def test_ranks_do_not_outlive_their_launcher(arguments, tmp_path):
    with Job([TRAIN_NET, "--nproc", 2, *arguments(BUSY)], tmp_path) as job:
        job.wait_for("iter: 3 ")
        job.process.kill()
        job.end()
    assert "The launcher is gone" in job.output


def by_hand(tmp_path, *commands):
    """Start each rank with its own command line, as on separate nodes, and return their endings."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        env = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe.getsockname()[1]),
            "WORLD_SIZE": "2",
        }
    first, second = (
        Job([TRAIN_NET, *x], tmp_path, env | {"RANK": str(i)}) for i, x in enumerate(commands)
    )
    with first, second:
        return [(job.end(), job.output) for job in (first, second)]


def test_different_configs_are_caught_at_start_up(arguments, folder, tmp_path):
    for status, output in by_hand(tmp_path, arguments(), arguments({"SOLVER.BASE_LR": 0.5})):
        assert status == 2
        assert "SOLVER.BASE_LR is 0.001 on rank 0, but 0.5 on rank 1" in output
    assert not folder.exists()


def test_different_data_are_caught_at_start_up(arguments, shapes, tmp_path):
    data = read(shapes)
    data["annotations"][0]["bbox"][0] += 1
    other = f"{write(tmp_path / 'other.json', data)}::{shapes.with_suffix('')}"
    for status, output in by_hand(tmp_path, arguments(), arguments({"DATASETS.TRAIN": other})):
        assert status == 2
        assert "The ranks disagree: the training data" in output


def test_one_ranks_error_reaches_all(arguments, tmp_path):
    endings = by_hand(tmp_path, arguments(), arguments({"DATASETS.TRAIN": "nowhere.json"}))
    assert [status for status, _ in endings] == [2, 2]
    assert "Rank 1 stopped: The annotation file nowhere.json does not exist" in endings[0][1]
