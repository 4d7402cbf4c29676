"""Peak memory and time to train and evaluate on an image of 1,000 objects, and one of 8000x4000."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageDraw

CASES = {"1,000 objects": ((1333, 800), 40, 25), "8000x4000": ((8000, 4000), 4, 2)}
# A model that has hardly been trained finds few objects, so every candidate is let through.
SETTINGS = """MODEL.ROI_HEADS.SCORE_THRESH 0 SOLVER.IMS_PER_BATCH 2 SOLVER.MAX_ITER 2
SOLVER.WARMUP_FACTOR 0.001 MODEL.WEIGHT hf://timm/resnet50.a1_in1k"""


def draw_grid(file: Path, size: tuple[int, int], columns: int, rows: int) -> None:
    picture, objects = Image.new("RGB", size), []
    width, height = 0.8 * size[0] / columns, 0.8 * size[1] / rows
    for index in range(columns * rows):
        x, y = index % columns * size[0] / columns, index // columns * size[1] / rows
        outline = [x, y, x + width, y, x + width / 2, y + height]
        ImageDraw.Draw(picture).polygon(outline, "orange")
        record = {"id": index, "image_id": 1, "category_id": 1, "area": width * height / 2}
        objects.append(record | {"bbox": [x, y, width, height], "segmentation": [outline]})
    picture.save(file.with_suffix(".jpg"))
    image = {"id": 1, "file_name": f"{file.stem}.jpg", "width": size[0], "height": size[1]}
    tree = {"images": [image], "annotations": objects, "categories": [{"id": 1, "name": "cone"}]}
    file.write_text(json.dumps(tree))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="e2e_mask_rcnn_R_50_FPN_1x.yaml")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE")
    args = parser.parse_intermixed_args()
    for name, (size, columns, rows) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            draw_grid(file := Path(folder, "grid.json"), size, columns, rows)
            words = ["DATASETS.TRAIN", file, "DATASETS.TEST", file, "OUTPUT_DIR", folder]
            words += ["MODEL.ROI_HEADS.DETECTIONS_PER_IMG", max(100, columns * rows)]
            words += [*SETTINGS.split(), *args.overrides]
            command = [sys.executable, "-m", "detbench", "train", "--config", args.config, *words]
            started = time.perf_counter()
            process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            found = json.loads(Path(folder, "inference/grid/segm.json").read_text())
            print(
                f"{name}: {usage.ru_maxrss / 2**20:.2f} GiB, {time.perf_counter() - started:.0f} "
                "s, "
                f"{len(found)} masks scored"
            )


if __name__ == "__main__":
    main()
