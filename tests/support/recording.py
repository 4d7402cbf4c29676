"""Records a tiny run of each model family: its seeded weights, its batches and its losses.

It uses only the public interface, so it can record any revision. To show that a change alters
nothing, record both checkouts on one machine and compare the two files:

    PYTHONPATH=CHECKOUT:tests python -m support.recording FILE.json

`tests/integration/recorded.json` is such a file.
"""

import json
import sys
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

import detbench
from detbench.data.shapes import draw_shapes
from support.families import FAMILIES

_TINY = Path(__file__).parents[1] / "tiny.yaml"
_PARTS = ("RESNETS", "FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD")
_COMMON = {
    "SEED": 3,
    "SOLVER.MAX_ITER": 3,
    "SOLVER.BASE_LR": 1e-4,
    "INPUT.MIN_SIZE_TRAIN": (48, 64),
    "INPUT.VERTICAL_FLIP_PROB_TRAIN": 0.5,
    "DATALOADER.CANVASES": 1,
}
SETTINGS = {
    "Mask R-CNN": {"INPUT.BRIGHTNESS": 0.3, "INPUT.HUE": 0.1},
    "Faster R-CNN": {
        "MODEL.MASK_ON": False,
        "MODEL.GEOMETRY": "torchvision",
        "MODEL.BACKBONE.CONV_BODY": "R-50-FPN",
        "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
        "MODEL.RESNETS.NORM_FUNC": "GN",
        "SOLVER.ACCUMULATION_STEPS": 2,
    },
    "BN": {f"MODEL.{part}.NORM_FUNC": "BN" for part in _PARTS} | {"SOLVER.CLIP_GRAD_NORM": 1},
    "GN and GCNet": {f"MODEL.{part}.NORM_FUNC": "GN" for part in _PARTS}
    | {
        "MODEL.GEOMETRY": "aligned",
        "MODEL.RESNETS.STAGE_WITH_CONTEXT": "0,1,1,0",
        "MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR": "FPNXconv1fcFeatureExtractor",
        "MODEL.ROI_BOX_HEAD.CONV_HEAD_DIM": 16,
    },
    **{name: settings for name, (settings, _) in FAMILIES.items() if name != "TTA"},
}
MODES = {"plain": "off", "fast": "on"}


def draw_data(folder):
    """Keep the shapes' labels, but store lossless pixels that no library version changes."""
    file = draw_shapes(folder / "shapes.json", 6, seed=0, size=(64, 96))
    random = np.random.RandomState(0)
    for path in sorted(file.with_suffix("").iterdir()):
        Image.fromarray(random.randint(0, 256, (64, 96, 3), np.uint8)).save(path, "PNG")
    return file


def record(family, mode, data, folder):
    """Train for three steps. Sums compare across machines, and `exact` only on one."""
    own = {"DATASETS.TRAIN": data, "OUTPUT_DIR": folder, "ACCELERATE": MODES[mode]}
    cfg = detbench.load_config(_TINY, _COMMON | SETTINGS[family] | own)
    weights = detbench.build_model(cfg).state_dict()
    batches = []

    def keep_batch(module, inputs):
        if type(module).__name__ == "GeneralizedRCNN" and torch.is_grad_enabled():
            batches.append(inputs[0])

    with (
        mock.patch.object(torch, "compile", lambda function, **_: function),
        torch.nn.modules.module.register_module_forward_pre_hook(keep_batch),
    ):
        detbench.train(cfg, skip_test=True)
    # The fast path's trial passes come before these.
    batches = batches[-cfg.SOLVER.MAX_ITER * cfg.SOLVER.ACCUMULATION_STEPS :]
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    final = torch.load(folder / "model_final.pth", weights_only=True)
    return {
        "tensor_names": _checksum([" ".join(weights).encode()]),
        "weights": sum(_weighted_sum(tensor) for tensor in weights.values()),
        "batches": [sum(_weighted_sum(field) for field in _without_seeds(x)) for x in batches],
        "seeds": [seed for batch in batches for seed in batch.seeds.tolist()],
        "losses": [{k: x for k, x in line.items() if k.startswith("loss_")} for line in lines],
        "exact": {
            "weights": _checksum_of_tensors(weights.values()),
            "batches": _checksum_of_tensors(field for batch in batches for field in batch),
            "trained": _checksum_of_tensors(final["model"].values()),
            "momentum": _checksum_of_tensors(final["optimizer"]["momentum"].values()),
        },
    }


def _without_seeds(batch):
    return [field for name, field in batch._asdict().items() if name != "seeds"]


def _weighted_sum(tensor):
    """Weigh each value by its place, so that a flip or another order changes the sum."""
    values = tensor.double().flatten()
    return (values * torch.arange(len(values)).double().sin()).sum().item()


def _checksum_of_tensors(tensors):
    return _checksum(tensor.contiguous().numpy().tobytes() for tensor in tensors)


def _checksum(chunks):
    return f"{zlib.crc32(b''.join(chunks)):08x}"


def main(output):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        data = draw_data(Path(scratch))
        recorded = {
            f"{family}, {mode}": record(family, mode, data, Path(scratch, family, mode))
            for family in SETTINGS
            for mode in MODES
        }
    rows = (f" {json.dumps(name)}: {json.dumps(values)}" for name, values in recorded.items())
    Path(output).write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1])
