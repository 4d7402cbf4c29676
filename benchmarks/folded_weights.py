"""Live batch norm on folded weights: the failure that detbench exists for, and its cure.

DETR's ResNet-50 is folded into a Caffe2-style R-50.pkl, and fine-tuned at the legacy learning rate.
"""

import pickle
import re
import subprocess
from pathlib import Path

import torch
from small_recipe import command, parser_for, read_result

from detbench.weights.read import read_weights

BUDGET = {
    "MODEL.BACKBONE.CONV_BODY": "R-50-FPN",
    "MODEL.RESNETS.STRIDE_IN_1X1": False,  # A Caffe2 file cannot say, and DETR's is in the 3x3.
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.MAX_ITER": 200,
    "SOLVER.BASE_LR": 0.02,
    "SOLVER.WARMUP_ITERS": 100,
    "SOLVER.WARMUP_FACTOR": 1 / 3,
    "SOLVER.LR_DECAY": "step",
    "SOLVER.STEPS": 160,
    "SOLVER.CLIP_GRAD_NORM": 0,
}
LIVE = {"MODEL.RESNETS.NORM_FUNC": "SyncBN"}
UNCALIBRATED = LIVE | {"MODEL.RECALIBRATE_NORMS": False}
UNCHECKED = UNCALIBRATED | {"MODEL.WEIGHT_CHECK": False}
RUNS = {
    "frozen": {},
    "recalibrated": LIVE,
    "uncalibrated": UNCALIBRATED,
    "unchecked": UNCHECKED,
    "unchecked_clipped": UNCHECKED | {"SOLVER.CLIP_GRAD_NORM": 35},
}
BRANCHES = {"1": "downsample.0", "2a": "conv1", "2b": "conv2", "2c": "conv3"}


def write_folded(path: Path) -> None:
    tensors = read_weights("hf://facebook/detr-resnet-50").tensors
    state = {name.removeprefix("backbone.body."): x for name, x in tensors.items()}
    # Caffe2 feeds BGR in 0-255 and divides by nothing, so the stem takes that over.
    std = 255 * torch.tensor([0.229, 0.224, 0.225])[:, None, None]
    state["stem.conv1.weight"] = (state["stem.conv1.weight"] / std).flip(1)
    layers = {"stem.conv1": ("conv1", "res_conv1")}
    for stage, block in {m.groups() for x in state if (m := re.match(r"layer(\d)\.(\d+)", x))}:
        for branch, conv in BRANCHES.items():
            layers[f"layer{stage}.{block}.{conv}"] = (
                f"res{int(stage) + 1}_{block}_branch{branch}",
            ) * 2
    blobs = {}
    for conv, (kernel, affine) in layers.items():
        if f"{conv}.weight" in state:
            norm = conv.replace("conv", "bn").replace("downsample.0", "downsample.1")
            scale = state[f"{norm}.weight"] / (state[f"{norm}.running_var"] + 1e-5).sqrt()
            shift = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * scale
            blobs |= {
                f"{kernel}_w": state[f"{conv}.weight"],
                f"{affine}_bn_s": scale,
                f"{affine}_bn_b": shift,
            }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps({name: x.numpy() for name, x in blobs.items()}, protocol=2))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    args = parser.parse_intermixed_args()
    weights = args.output / "folded" / "R-50.pkl"
    if not weights.exists():
        write_folded(weights)
    for name in args.runs:
        settings = {"MODEL.WEIGHT": weights} | BUDGET | RUNS[name]
        overrides = [word for pair in settings.items() for word in pair] + args.overrides
        folder = weights.parent / name
        done = subprocess.run(command(args.data, folder, overrides), capture_output=True, text=True)
        if done.returncode:
            print(
                f"{name}: exit {done.returncode}:", done.stderr.rpartition("error: ")[2], flush=True
            )
        else:
            result = read_result(folder)
            print(f"{name}: box AP {result.box_ap:.1f}, mask AP {result.mask_ap:.1f}", flush=True)


if __name__ == "__main__":
    main()
