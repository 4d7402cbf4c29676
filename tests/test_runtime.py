"""Precision, cores, stop requests and time limits."""

import math
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from helpers import TRAIN_NET, logged, python, read, saved

from detbench import Predictor, distributed
from detbench.runtime import cores, precision, signals, time_limit

AUTO = {"DTYPE": "auto", "SOLVER.MAX_ITER": 1}
CPU = torch.device("cpu")


@pytest.fixture
def hardware(monkeypatch):
    def have(*, bf16):
        monkeypatch.setattr(precision, "has_native_bf16", lambda device: bf16)

    return have


@pytest.mark.parametrize(
    ("features", "onednn", "expected"),
    [
        ({"avx512_bf16": True}, True, True),
        ({"amx_bf16": True}, True, True),
        ({"avx512_f": True, "avx512_bf16": False}, True, False),  # oneDNN would emulate it.
        ({"avx512_bf16": True}, False, False),
        ({"neon": True}, True, False),
    ],
)
def test_bf16_counts_only_in_hardware(features, onednn, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn, False)
    assert precision.has_native_bf16(CPU) == expected


def test_auto_trains_in_bf16_but_scores_and_predicts_in_fp32(
    hardware, train, cli, arguments, shapes, folder, tmp_path
):
    hardware(bf16=True)
    settings = AUTO | {"MODEL.RESNETS.NORM_FUNC": "BN"}
    assert "cpu in bfloat16" in train(settings, test=True).out
    train(settings | {"DTYPE": "bfloat16", "OUTPUT_DIR": tmp_path / "asked"})
    assert logged(folder)[0]["loss"] == logged(tmp_path / "asked")[0]["loss"]

    results = folder / "inference/shapes/bbox.json"
    after_training = read(results)
    cli("test", "--config", folder / "config.yml")
    assert read(results) == after_training
    cli("test", *arguments(settings | {"DTYPE": "float32"}))
    assert read(results) == after_training
    cli("test", *arguments(settings | {"DTYPE": "bfloat16"}))
    assert read(results) != after_training

    image = shapes.with_suffix("") / "0001.jpg"
    default, exact, asked = (
        Predictor(folder, threshold=0, overrides={"MODEL.DEVICE": "cpu"} | x)(image)[0].to_json()
        for x in ({}, {"DTYPE": "float32"}, {"DTYPE": "bfloat16"})
    )
    assert default == exact != asked


@pytest.mark.parametrize(
    ("first", "bf16_then", "bf16_now", "expected", "warned"),
    [
        ("auto", False, True, "float32", False),
        ("float32", True, True, "float32", False),
        ("auto", True, True, "bfloat16", False),
        ("auto", True, False, "float32", True),
    ],
)
def test_a_resumed_run_keeps_its_precision_unless_that_is_emulated(
    first, bf16_then, bf16_now, expected, warned, hardware, train, folder
):
    hardware(bf16=bf16_then)
    train(AUTO | {"DTYPE": first})
    hardware(bf16=bf16_now)
    printed = train(AUTO | {"SOLVER.MAX_ITER": 2})
    assert f"cpu in {expected}" in printed.out
    assert ("would be emulated" in printed.err) == warned
    assert saved(folder)["config"]["DTYPE"] == expected


def test_a_run_of_the_first_release_stays_in_fp32(hardware, cli, shapes, folder):
    hardware(bf16=True)
    shutil.copytree(Path(__file__).parent / "format_1", folder)
    settings = ["OUTPUT_DIR", folder, "DATASETS.TRAIN", shapes]
    printed = cli("train", "--config", folder / "config.yml", "--skip-test", *settings)
    assert "cpu in float32" in printed.out
    assert "DTYPE" not in printed.out + printed.err


UNEQUAL_RANKS = """
import os
from detbench.runtime import precision
precision.has_native_bf16 = lambda device: os.environ["RANK"] == "0"
"""


def test_ranks_take_bf16_only_if_all_have_it(arguments, tmp_path):
    (tmp_path / "unequal.py").write_text(UNEQUAL_RANKS)
    settings = AUTO | {"PLUGINS": tmp_path / "unequal.py"}
    printed = python(TRAIN_NET, "--nproc", 2, "--skip-test", *arguments(settings))
    assert "2 x cpu in float32" in printed


@pytest.mark.parametrize(
    ("affinities", "expected"),
    [
        ([range(64)] * 4, 16),  # no binding
        ([range(0, 16), range(16, 32), range(32, 48), range(48, 64)], 16),  # cores of their own
        ([range(0, 32), range(0, 32), range(32, 64), range(32, 64)], 16),  # two to a socket
        ([range(2)] * 3, 1),
    ],
)
def test_a_rank_gets_its_share_of_the_cores_that_it_may_use(affinities, expected, monkeypatch):
    def gather(own):
        host, _ = own
        return [(host, set(x)) for x in affinities] + [(f"not {host}", set(range(64)))]

    monkeypatch.setattr(cores, "usable_cores", lambda: set(affinities[0]))
    monkeypatch.setattr(distributed, "gather", gather)
    assert cores.share_of_cores() == expected


def test_a_chosen_number_of_workers_is_honoured(train, monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: {0})
    make_loader, started = torch.utils.data.DataLoader, []

    def loader(*arguments, **options):
        started.append(options["num_workers"])
        return make_loader(*arguments, **options)

    monkeypatch.setattr(torch.utils.data, "DataLoader", loader)
    train({"DATALOADER.NUM_WORKERS": 3})
    assert started == [3]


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
        assert request.poll(20) == (0, False)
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
