"""The command line: its start-up, its launchers and what a terminal shows."""

import os
import pty
import re
import socket
import subprocess
import sys

import pytest
import torch
from support.helpers import (
    TEST_NET,
    TRAIN_NET,
    python,
    read,
)
from torch._inductor.runtime.runtime_utils import cache_dir


def test_the_legacy_launcher_and_tools_run(arguments, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        launch = [
            "-m",
            "torch.distributed.launch",
            "--nproc_per_node=2",
            f"--master_port={probe.getsockname()[1]}",
        ]
    printed = python(*launch, TRAIN_NET, *arguments({"DATALOADER.NUM_WORKERS": 1}))
    assert printed.count("iter: 4") == 1
    assert "on 2 x cpu" in printed
    trained = read(folder / "inference/shapes/metrics.json")
    python(TEST_NET, "--config-file", *arguments()[1:])
    assert read(folder / "inference/shapes/metrics.json")["bbox"]["AP"] == pytest.approx(
        trained["bbox"]["AP"], abs=1e-6
    )


def test_a_terminal_gets_a_progress_bar(arguments):
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        TRAIN_NET,
        "--skip-test",
        *map(str, arguments({"SOLVER.MAX_ITER": 20})),
    ]
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        shown = b""
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:  # Linux's end of file on a terminal
            pass
    os.close(ours)
    assert process.returncode == 0
    assert re.search(r"training .*20/20.* ETA .*loss \d", shown.decode())


def test_compiled_code_is_cached_where_it_outlives_a_reboot(cli, monkeypatch, tmp_path):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cli("evaluate", "a.json", "b.json", status=2)
    assert cache_dir() == str(tmp_path / "detbench")


def test_help_does_not_import_torch():
    printed = python("-X", "importtime", "-m", "detbench", "train", "--help")
    assert "--skip-test" in printed
    assert not re.search(r"\| +torch$", printed, re.MULTILINE)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_exits_2_without_a_traceback(arguments, folder):
    printed = python(TRAIN_NET, *arguments({"MODEL.DEVICE": "cuda"}), status=2)
    assert "MODEL.DEVICE cpu" in printed
    assert "Traceback" not in printed
    assert not folder.exists()
