"""`detbench evaluate`."""

import argparse
import json
from pathlib import Path

from detbench.cli.arguments import positive
from detbench.errors import InputError

_FIELDS = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("truth", type=Path, metavar="GT.json", help="COCO annotations")
    parser.add_argument("results", type=Path, metavar="RESULTS.json", help="COCO results")
    types = "may be repeated (default: all that both files have)"
    parser.add_argument("--iou-type", choices=_FIELDS, action="append", help=types)
    limit = "counted per image and class (default: 100)"
    parser.add_argument("--max-detections", type=positive, default=100, metavar="N", help=limit)
    parser.add_argument("--crowds-as-objects", action="store_true", help="ignore iscrowd")
    parser.add_argument("--json", action="store_true", help="print JSON, on a scale of 0 to 1")


def run(args: argparse.Namespace) -> None:
    from detbench.console import transcript
    from detbench.data.annotations.box_checks import check_boxes, check_crowds
    from detbench.data.catalog import Location
    from detbench.data.readers import read_annotations
    from detbench.evaluation.scoring import Scoring, can_score
    from detbench.files import read_json
    from detbench.report.tables import ap_table

    if args.max_detections <= 10:
        raise InputError("--max-detections must be above 10, since AR1 and AR10 are scored too.")
    with transcript(to_stderr=True):
        truth, results = (
            read_annotations(Location.of(args.truth)),
            read_json(args.results, "results file"),
        )
        if not isinstance(results, list) or not all(isinstance(x, dict) for x in results):
            raise InputError(
                f"{args.results} is not a COCO results file, which is a list of detections. "
                "The ground truth comes first, and the results second."
            )
        check_boxes(truth)
        check_crowds(truth, as_objects=args.crowds_as_objects)
        truth.log_problems()
        first = results[0] if results else {}
        present = [name for name, field in _FIELDS.items() if first.get(field)]
        scorable = [name for name in present if can_score(truth, name)]
        iou_types = args.iou_type or scorable or present or ["bbox"]
        metrics = {x: Scoring(truth, results, x, args.max_detections).metrics() for x in iou_types}
    print(json.dumps(metrics, indent=2) if args.json else ap_table(metrics))
