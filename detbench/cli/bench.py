"""`detbench bench`."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import detbench
from detbench.cli.arguments import add_config_arguments, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, default="e2e_mask_rcnn_R_50_FPN_1x.yaml")
    parser.add_argument("--steps", type=positive, metavar="N", help="default: 100; 5 on a CPU")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    from detbench import distributed
    from detbench.config.node import Config
    from detbench.data.catalog import is_absent
    from detbench.data.shapes import draw_shapes
    from detbench.report.tables import table
    from detbench.workflows.bench import bench

    cfg = detbench.load_config(args.config, args.overrides)
    with tempfile.TemporaryDirectory() as scratch:
        if all(map(is_absent, cfg.DATASETS.TRAIN)):
            # 640x384 becomes 800x1333 under the COCO recipes.
            file = draw_shapes(
                Path(scratch, "shapes.json"), 64, seed=0, size=(384, 640), max_objects=13
            )
            weight = "" if cfg.MODEL.WEIGHT.startswith("catalog://") else cfg.MODEL.WEIGHT
            cfg = Config.of(cfg.chosen() | {"DATASETS.TRAIN": (str(file),), "MODEL.WEIGHT": weight})
            weights = weight or "random weights"
            print(f"Drawn shapes stand in for the training data, with {weights}", file=sys.stderr)
        result = bench(cfg, args.steps)
    if distributed.rank() > 0:
        return
    timings = {"step": result.step, "with_loader": result.with_loader}
    if args.json:
        figures = {name: timing._asdict() for name, timing in timings.items()}
        rates = {"step": result.step_flop_rate, "convolution": result.convolution_flop_rate}
        print(json.dumps({"setting": result.setting, **figures, "flops_per_second": rates}))
    else:
        names = ("step alone", "with the loader")
        rows = [
            [k, f"{x.images_per_second:.2f}", f"{x.peak_mib / 1024:.2f}"]
            for k, x in zip(names, timings.values(), strict=True)
        ]
        print(result.setting, table([["", "images/s", "peak memory, GiB"], *rows]), sep="\n")
        print(
            f"The step reaches {result.step_flop_rate / 1e9:,.0f} GFLOP/s on one device; a lone "
            f"3x3 convolution reaches {result.convolution_flop_rate / 1e9:,.0f}."
        )
