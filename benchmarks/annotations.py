"""Start-up time and memory on annotations of COCO's size, and of a tenth of it. Linux only.

Memory is what the training process and its workers hold together (anonymous PSS), early and late
in a short run of a narrow model. A run on 100 images shows what is not the annotations'.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

IMAGES, OBJECTS = 118_000, 860_000


def generate(folder: Path, share: float) -> Path:
    """A polygon has 27 points on average, with two decimals. All images link to one file."""
    random, images, objects = (
        np.random.default_rng(0),
        round(IMAGES * share),
        round(OBJECTS * share),
    )
    (folder / "images").mkdir(parents=True)
    for image in range(images):
        if image % 50_000 == 0:  # A file can have only so many names.
            Image.new("RGB", (640, 480), "grey").save(original := folder / f"{image}.jpg")
        os.link(original, folder / "images" / f"{image:012}.jpg")
    outlines = []
    for points in random.integers(6, 49, 2000):
        turn, radius = np.linspace(0, 2 * np.pi, points, endpoint=False), random.uniform(10, 120)
        xy = (
            random.uniform(120, (520, 360)) + radius * np.stack([np.cos(turn), np.sin(turn)], 1)
        ).round(2)
        box = [*xy.min(0).tolist(), *np.ptp(xy, axis=0).round(2).tolist()]
        shape = {"segmentation": [xy.ravel().tolist()], "area": np.pi * radius**2, "bbox": box}
        outlines.append(json.dumps(shape | {"iscrowd": 0}, separators=(",", ": "))[:-1])
    owners = random.integers(images, size=objects).tolist()
    rows = (
        f'{outlines[i % 2000]},"image_id": {x},"category_id": {i % 80 + 1},"id": {i + 1}}}'
        for i, x in enumerate(owners)
    )
    address = "http://images.example.org/train2017"
    head = {
        "images": [
            {"id": i, "file_name": f"{i:012}.jpg", "height": 480, "width": 640, "license": 1}
            | {"coco_url": f"{address}/{i:012}.jpg", "flickr_url": f"{address}/{i:024}.jpg"}
            for i in range(images)
        ],
        "categories": [{"id": i, "name": f"class {i}"} for i in range(1, 81)],
    }
    (folder / "a.json").write_text(f'{json.dumps(head)[:-1]}, "annotations": [{",".join(rows)}]}}')
    return folder / "a.json"


def kib(pid: object, file: str, field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text())[1])


def run(file: Path, workers: int, steps: int) -> str:
    words = [
        "--config",
        "demo/shapes.yaml",
        "DATASETS.TRAIN",
        file,
        "OUTPUT_DIR",
        file.parent / f"run{workers}",
    ]
    words += [
        "DATALOADER.NUM_WORKERS",
        workers,
        "SOLVER.LOG_PERIOD",
        1,
        "SOLVER.MAX_ITER",
        steps + 10,
    ]
    words += [
        "SOLVER.BASE_LR",
        0,
        "MODEL.DEVICE",
        "cpu",
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE",
        4,
        "INPUT.MIN_SIZE_TRAIN",
        64,
    ]
    command, started, held = (
        [sys.executable, "-m", "detbench", "train", *map(str, words)],
        time.perf_counter(),
        [],
    )
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        pid = process.pid
        for step, _ in enumerate((line for line in process.stdout if " iter: " in line), 1):
            if step == 1:
                first = time.perf_counter() - started
            if step in (10, steps):
                family = [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
                held.append(sum(kib(x, "smaps_rollup", "Pss_Anon") for x in family) / 2**10)
                peak = kib(pid, "status", "VmHWM") / 2**10
    assert process.returncode == 0
    memory = f"{held[0]:.0f} MiB held at step 10, {held[1]:.0f} at step {steps}; peak {peak:.0f}"
    return f"first step after {first:.1f} s; {memory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    for share, counts in ((100 / IMAGES, [0]), (0.1, [0]), (1, [0, 2])):
        with tempfile.TemporaryDirectory() as folder:
            file = generate(Path(folder), share)
            for workers in counts:
                size = f"{IMAGES * share:,.0f} images, {file.stat().st_size / 1e6:.0f} MB"
                print(f"{size}, {workers} workers: {run(file, workers, args.steps)}", flush=True)


if __name__ == "__main__":
    main()
