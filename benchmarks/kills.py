"""Kills a tiny run at 20 random moments, some inside a save, and compares it with a whole run."""

import argparse
import random
import re
import sys
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from helpers import TINY, TRAIN_NET, everywhere, python, saved, words
from processes import kill_at_random

from detbench.data.shapes import draw_shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nproc", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    moments = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        settings = everywhere("SyncBN") | {
            "DATASETS.TRAIN": draw_shapes(scratch / "shapes.json", 12, seed=0, size=(64, 96)),
            "INPUT.MIN_SIZE_TRAIN": (48, 64),
            "DATALOADER.NUM_WORKERS": 1,
            "SOLVER.IMS_PER_BATCH": 2 * args.nproc,
            "SOLVER.MAX_ITER": 200,
            "SOLVER.CHECKPOINT_PERIOD": 2,
        }
        command = [
            TRAIN_NET,
            "--config",
            TINY,
            "--skip-test",
            "--nproc",
            args.nproc,
            *words(settings),
        ]
        whole, killed = scratch / "whole", scratch / "killed"
        python(*command, "OUTPUT_DIR", whole)
        for number in range(20):
            inside = number % 3 == 1
            printed = kill_at_random(
                [*command, "OUTPUT_DIR", killed], killed, scratch, moments, inside_a_save=inside
            )
            steps = re.findall(r"iter: (\d+)", printed)
            print(
                f"ran steps {steps[0]} to {steps[-1]}; killed{' inside a save' * inside}",
                flush=True,
            )
        python(*command, "OUTPUT_DIR", killed)
        for part in ("model", "optimizer"):
            torch.testing.assert_close(saved(killed)[part], saved(whole)[part], atol=0, rtol=0)
    print("Weights, statistics and momentum are identical, bit for bit.")


if __name__ == "__main__":
    main()
