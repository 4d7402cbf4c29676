"""`detbench evaluate`."""

import argparse
import json
from pathlib import Path

from detbench.cli.arguments import positive
from detbench.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("truth", type=Path, metavar="GT.json", help="COCO annotations")
    parser.add_argument("results", type=Path, metavar="RESULTS.json", help="COCO results")
    parser.add_argument(
        "--iou-type",
        choices=("bbox", "segm", "keypoints"),
        action="append",
        help="may be repeated (default: all that both files have)",
    )
    parser.add_argument(
        "--max-detections",
        type=positive,
        default=100,
        metavar="N",
        help="counted per image and class (default: 100)",
    )
    parser.add_argument("--crowds-as-objects", action="store_true", help="ignore iscrowd")
    parser.add_argument("--json", action="store_true", help="print JSON, on a scale of 0 to 1")


def run(args: argparse.Namespace) -> None:
    from detbench.console import transcript
    from detbench.evaluation.results_file import score_results_file
    from detbench.report.tables import ap_table

    if args.max_detections <= 10:
        raise InputError("--max-detections must be above 10, since AR1 and AR10 are scored too.")
    with transcript(to_stderr=True):
        metrics = score_results_file(
            args.truth,
            args.results,
            iou_types=args.iou_type,
            max_detections=args.max_detections,
            crowds_as_objects=args.crowds_as_objects,
        )
    print(json.dumps(metrics, indent=2) if args.json else ap_table(metrics))
