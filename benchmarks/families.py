"""Trains each model family from scratch on drawn shapes, at the demo's widths."""

import argparse
import contextlib
import io
import time
from pathlib import Path

import detbench
from detbench.data.shapes import draw_shapes

BOXES = {"MODEL.MASK_ON": False}
RES5 = "ResNet50Conv5ROIFeatureExtractor"
FAMILIES = {
    "Mask R-CNN C4": {
        "MODEL.BACKBONE.CONV_BODY": "R-18-C4",
        "MODEL.RPN": {
            "USE_FPN": False,
            "ANCHOR_STRIDE": 16,
            "ANCHOR_SIZES": (32, 44, 60),
            "POST_NMS_TOP_N_TEST": 30,
        },
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
        "MODEL.ROI_BOX_HEAD": {
            "FEATURE_EXTRACTOR": RES5,
            "POOLER_SCALES": 1 / 16,
            "POOLER_RESOLUTION": 8,
        },
        "MODEL.ROI_MASK_HEAD": {
            "FEATURE_EXTRACTOR": RES5,
            "POOLER_SCALES": 1 / 16,
            "RESOLUTION": 8,
            "SHARE_BOX_FEATURE_EXTRACTOR": True,
        },
    },
    "ResNeXt": BOXES
    | {
        "MODEL.BACKBONE.CONV_BODY": "R-50-FPN",
        "MODEL.RESNETS": {
            "NUM_GROUPS": 2,
            "WIDTH_PER_GROUP": 8,
            "RES2_OUT_CHANNELS": 24,
            "STRIDE_IN_1X1": False,
        },
    },
    "Keypoint R-CNN": BOXES
    | {
        "MODEL.KEYPOINT_ON": True,
        "MODEL.ROI_KEYPOINT_HEAD": {
            "SHARE_BOX_FEATURE_EXTRACTOR": False,
            "CONV_LAYERS": (32, 32, 32),
            "POOLER_SCALES": (1 / 4, 1 / 8),
            "POOLER_SAMPLING_RATIO": 2,
            "POOLER_RESOLUTION": 7,
            "RESOLUTION": 28,
        },
    },
    "RetinaNet": BOXES
    | {
        "MODEL.RETINANET_ON": True,
        "SOLVER.CLIP_GRAD_NORM": 1,  # From scratch, one spike of the focal loss kills the towers.
        "SOLVER.BASE_LR": 0.05,  # That limit shrinks every step about fivefold.
        "MODEL.BACKBONE.CONV_BODY": "R-18-FPN-RETINANET",
        "MODEL.RETINANET": {
            "NUM_CONVS": 1,
            "ASPECT_RATIOS": 1,
            "ANCHOR_SIZES": (28, 56, 96, 128, 160),
        },
    },
    "RPN only": BOXES | {"MODEL.RPN_ONLY": True},
    "Modulated DCN": BOXES
    | {"MODEL.RESNETS": {"STAGE_WITH_DCN": "0,0,1,1", "WITH_MODULATED_DCN": True}},
    "Plain DCN, with test-time augmentation": BOXES
    | {
        "MODEL.RESNETS.STAGE_WITH_DCN": "0,0,1,1",
        "TEST.BBOX_AUG": {"ENABLED": True, "H_FLIP": True, "SCALES": (112, 144)},
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/families"))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--only", choices=FAMILIES, nargs="+", default=FAMILIES)
    args = parser.parse_args()
    common = {
        "DATASETS.TRAIN": draw_shapes(args.output / "train.json", 400, seed=0),
        "DATASETS.TEST": draw_shapes(args.output / "val.json", 60, seed=1),
        "SOLVER.MAX_ITER": args.steps,
        "SOLVER.IMS_PER_BATCH": 4,
        "SOLVER.BASE_LR": 0.01,
    }
    for name in args.only:
        settings = common | FAMILIES[name] | {"OUTPUT_DIR": args.output / name}
        started = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            scores = detbench.train(detbench.load_config("demo/shapes.yaml", settings))["val"]
        shown = (
            f"{task} {key} {100 * figures[key]:.1f}"
            for task, figures in scores.items()
            for key in ("AP", "AP50", "AR@100")
            if key in figures
        )
        print(f"{name}: {', '.join(shown)} ({time.perf_counter() - started:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
