"""Takes every config of maskrcnn-benchmark through one training step, or to its refusal.

Only the data, the class count, the weights, the image size, the batch and the RoIs are overridden.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

import torch

from detbench import build_model, cli, load_config

SMALL = {
    "MODEL.WEIGHT": "",
    "INPUT.MIN_SIZE_TRAIN": 128,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 1,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
}


def counts(config: Path) -> dict[str, int]:
    with torch.device("meta"):
        model = build_model(load_config(config))
    trainable = [x for x in model.parameters() if x.requires_grad]
    return {
        "state_dict_keys": len(model.state_dict()),
        "parameters": sum(x.numel() for x in model.parameters()),
        "trainable_parameters": sum(x.numel() for x in trainable),
        "trainable_tensors": len(trainable),
    }


def train(config: Path, settings: dict[str, object]) -> tuple[int, str]:
    """Return the exit status, and the loss or the error."""
    with tempfile.TemporaryDirectory() as folder, io.StringIO() as printed:
        words = [str(x) for pair in (settings | {"OUTPUT_DIR": folder}).items() for x in pair]
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            status = cli.main(["train", "--config", str(config), "--skip-test", *words])
        if status:
            return status, printed.getvalue().splitlines()[-1]
        line = json.loads(Path(folder, "metrics.jsonl").read_text())
        return int(line["skipped"]), f"loss {line['loss']:.4g}"


def small(config: Path, data: Path) -> dict[str, object]:
    file = data / ("person_keypoints.json" if "keypoint" in config.name else "instances.json")
    classes = len(json.loads(file.read_text())["categories"]) + 1
    return SMALL | {
        "DATASETS.TRAIN": file,
        "DATASETS.TEST": file,
        "MODEL.ROI_BOX_HEAD.NUM_CLASSES": classes,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, help="maskrcnn-benchmark's configs folder")
    parser.add_argument("index", type=Path, help="JSON: for each, `out_of_scope` and its counts")
    parser.add_argument("data", type=Path, help="has instances.json and person_keypoints.json")
    args, failures = parser.parse_args(), 0
    for name, expected in json.loads(args.index.read_text()).items():
        config = args.configs / name
        if expected["out_of_scope"] not in (None, "voc"):  # Pascal VOC's labels are read.
            status, note = train(config, {})
            passed = status == 2 and expected["out_of_scope"] in note.lower()
        else:
            status, note = train(config, small(config, args.data))
            passed = status == 0 and counts(config).items() <= expected.items()
        failures += not passed
        print(f"{'ok  ' if passed else 'FAIL'} {name}: {note}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
