"""Time to the first step, and peak memory, with up to 100,000 YOLO label files. Linux only.

The run on 100 files shows what starting up takes without them.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

CONFIG = "finetune/mask_rcnn_R_18_FPN_small.yaml"
OBJECTS_PER_IMAGE = 7  # as in COCO
NUM_CLASSES = 80
MAX_LINKS = 50_000  # A file can have only so many names.


def write_export(folder: Path, num_images: int) -> None:
    """Put a tenth of the images into the validation split. They all link to a few files."""
    random = np.random.default_rng(0)
    for kind in ("images", "labels"):
        for split in ("train", "val"):
            (folder / kind / split).mkdir(parents=True)
    names = ", ".join(f"class {number}" for number in range(NUM_CLASSES))
    (folder / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: [{names}]\n")
    for image in range(num_images):
        if image % MAX_LINKS == 0:
            original = folder.parent / f"{image}.jpg"
            Image.new("RGB", (640, 480), "grey").save(original)
        split = "val" if image % 10 == 0 else "train"
        os.link(original, folder / "images" / split / f"{image:06}.jpg")
        boxes = random.uniform((0.2, 0.2, 0.05, 0.05), (0.8, 0.8, 0.4, 0.4), (OBJECTS_PER_IMAGE, 4))
        rows = [
            f"{random.integers(NUM_CLASSES)} {x:.6f} {y:.6f} {width:.6f} {height:.6f}\n"
            for x, y, width, height in boxes
        ]
        (folder / "labels" / split / f"{image:06}.txt").write_text("".join(rows))


def train_one_step(export: Path, output: Path) -> tuple[float, float]:
    """Return the seconds until the step is logged, and the peak memory in MiB."""
    command = [sys.executable, "-m", "detbench", "train", "--skip-test", "--config", CONFIG]
    command += ["DATASETS.TRAIN", str(export), "OUTPUT_DIR", str(output), "SOLVER.MAX_ITER", "1"]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert process.stdout is not None
    (seconds,) = [time.perf_counter() - start for line in process.stdout if " iter: 1 " in line]
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return seconds, usage.ru_maxrss / 2**10


def main() -> None:
    for num_images in (100, 10_000, 100_000):
        with tempfile.TemporaryDirectory() as scratch:
            export = Path(scratch, "export")
            write_export(export, num_images)
            seconds, memory = train_one_step(export, Path(scratch, "run"))
        print(f"{num_images:,} label files: {seconds:.1f} s, {memory:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
