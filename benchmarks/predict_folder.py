"""Times `detbench predict --no-pictures` beside the bare model, and measures its peak memory.

Each folder that it predicts on holds links to the given images, as many times as it takes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from detbench import Predictor
from detbench.data.images.decode import read_image
from detbench.inference.sources import list_images
from detbench.runtime.allocator import freed_memory_kept


def bare_rate(checkpoint: str, files: list[Path], count: int) -> float:
    """Return the images per second of the model alone, on images that are decoded and resized."""
    pipeline = Predictor(checkpoint)._pipeline
    batches = [pipeline.resizer([read_image(file)]) for file in files]
    with freed_memory_kept():
        pipeline(batches[0])
        start = time.perf_counter()
        for batch in islice(cycle(batches), count):
            pipeline(batch)
    return count / (time.perf_counter() - start)


def run_command(checkpoint: str, files: list[Path], count: int) -> tuple[float, float]:
    """Return the command's seconds, and its peak memory in MiB."""
    with tempfile.TemporaryDirectory() as scratch:
        images = Path(scratch, "images")
        images.mkdir()
        for number, file in enumerate(islice(cycle(files), count)):
            (images / f"{number}{file.suffix}").symlink_to(file.resolve())
        words = ["predict", checkpoint, str(images), "--no-pictures", "--output", f"{scratch}/out"]
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "detbench", *words])
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("The command failed.")
        return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("images", help="a folder")
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 10000])
    args = parser.parse_args()
    files = [Path(str(file)) for file in islice(list_images(args.images), 100)]

    results = {count: run_command(args.checkpoint, files, count) for count in args.counts}
    bare = bare_rate(args.checkpoint, files, min(args.counts))
    print(f"The bare model: {bare:.1f} images/s")
    for count, (seconds, memory) in results.items():
        rate = count / seconds
        speed = f"{rate:.1f} images/s with start-up, or {rate / bare:.2f} of the bare rate"
        print(f"{count} images: {speed}; {memory:.0f} MiB")


if __name__ == "__main__":
    main()
