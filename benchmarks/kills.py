"""Kills a tiny run at 20 random moments, some inside a save, and compares it with a whole run."""

import argparse
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from detbench.data.shapes import draw_shapes

TINY = Path(__file__).parents[1] / "tests" / "tiny.yaml"
NORMED_PARTS = ("RESNETS", "FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD")


def logged_steps(log: Path) -> list[str]:
    return re.findall(r"iter: (\d+)", log.read_text())


def suspend_if_saving(group: int, folder: Path) -> bool:
    """Suspend a run's processes if a checkpoint is unfinished, and say whether one is."""
    if not any(folder.glob(".model_*.partial")):
        return False
    os.killpg(group, signal.SIGSTOP)
    time.sleep(0.05)
    if any(folder.glob(".model_*.partial")):
        return True
    os.killpg(group, signal.SIGCONT)
    return False


def run_and_kill(
    command: list[str], folder: Path, moments: random.Random, *, inside_a_save: bool
) -> list[str]:
    """Start a run, `kill -9` it after a few steps, and return the steps that it logged."""
    log = folder.with_suffix(".txt")
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "OUTPUT_DIR", str(folder)],
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def wait_until(condition: Callable[[], bool], pause: float) -> None:
        while not condition():
            if process.poll() is not None:
                sys.exit(f"The run ended before it was killed:\n{log.read_text()}")
            time.sleep(pause)

    try:
        steps = moments.randint(1, 4)
        wait_until(lambda: len(logged_steps(log)) >= steps, pause=0.002)
        if inside_a_save:
            wait_until(lambda: suspend_if_saving(process.pid, folder), pause=0)
        else:
            time.sleep(moments.uniform(0, 0.1))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return logged_steps(log)


def run_to_the_end(command: list[str], folder: Path) -> dict:
    """Return the final checkpoint."""
    subprocess.run([*command, "OUTPUT_DIR", str(folder)], stdout=subprocess.DEVNULL, check=True)
    return torch.load(folder / "model_final.pth", weights_only=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nproc", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE")
    args = parser.parse_intermixed_args()
    moments = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        settings = {
            **{f"MODEL.{part}.NORM_FUNC": "SyncBN" for part in NORMED_PARTS},
            "DATASETS.TRAIN": draw_shapes(scratch / "shapes.json", 12, seed=0, size=(64, 96)),
            "INPUT.MIN_SIZE_TRAIN": (48, 64),
            "DATALOADER.NUM_WORKERS": 1,
            "SOLVER.IMS_PER_BATCH": 2 * args.nproc,
            "SOLVER.MAX_ITER": 10 * args.kills,
            "SOLVER.CHECKPOINT_PERIOD": 2,
        }
        command = [sys.executable, "-m", "detbench", "train", "--config", str(TINY), "--skip-test"]
        command += ["--nproc", str(args.nproc)]
        command += [str(word) for pair in settings.items() for word in pair]
        command += args.overrides

        whole = run_to_the_end(command, scratch / "whole")
        for number in range(args.kills):
            inside_a_save = number % 3 == 1
            steps = run_and_kill(command, scratch / "killed", moments, inside_a_save=inside_a_save)
            ending = "killed inside a save" if inside_a_save else "killed"
            print(f"ran steps {steps[0]} to {steps[-1]}; {ending}", flush=True)
        killed = run_to_the_end(command, scratch / "killed")
    for part in ("model", "optimizer"):
        torch.testing.assert_close(killed[part], whole[part], atol=0, rtol=0)
    print("Weights, statistics and momentum are identical, bit for bit.")


if __name__ == "__main__":
    main()
