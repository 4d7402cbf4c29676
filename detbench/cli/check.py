"""`detbench check`."""

import argparse
import json
import re
import sys
from pathlib import Path

import detbench
from detbench.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="FILE.json[::IMAGE_DIR], or a name")
    rest = "data sets to compare with the first, and then config keys to change"
    parser.add_argument("rest", nargs="*", metavar="VALIDATION_SET ... KEY VALUE", help=rest)
    parser.add_argument(
        "--config",
        "--config-file",
        metavar="FILE",
        default="finetune/mask_rcnn_R_18_FPN_small.yaml",
        help="for sizes, anchors and augmentation (default: %(default)s)",
    )
    parser.add_argument("--no-images", action="store_true", help="read only the annotations")
    samples = "for pictures of training samples (default: %(default)s)"
    parser.add_argument("--output", type=Path, default="runs/check", metavar="DIR", help=samples)
    parser.add_argument("--json", action="store_true", help="print JSON, with every id")


def run(args: argparse.Namespace) -> None:
    from detbench.assembly.resolve import resolve
    from detbench.console import transcript
    from detbench.data.catalog import is_absent
    from detbench.files import writing_to
    from detbench.report.tables import data_summary
    from detbench.workflows.check import check_data

    specs, words = [args.dataset], list(args.rest)
    while words and not re.fullmatch(r"[A-Z][A-Z_.0-9]*(=.*)?", words[0]):
        specs.append(words.pop(0))
    with transcript(to_stderr=True), writing_to(args.output):
        cfg = resolve(detbench.load_config(args.config, words))
        specs += [x for x in cfg.DATASETS.TEST if not specs[1:] and not is_absent(x)]
        pictures = None if args.no_images else args.output
        found = check_data(cfg, specs, pictures, max_ids=sys.maxsize if args.json else 10)
    if args.json:
        print(json.dumps(found[0] | {"validation": found[1:]}, indent=2))
    else:
        print("\n\n".join(map(data_summary, found)))
    if refused := [x["data_set"] for x in found if not x["usable"]]:
        raise InputError(
            f"Training would refuse {refused[0]}: repair the images listed above. --no-images "
            "checks the annotations alone."
        )
