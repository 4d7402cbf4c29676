"""`detbench predict`."""

import argparse
from collections import Counter
from pathlib import Path

import detbench
from detbench.cli.arguments import add_checkpoint_arguments
from detbench.errors import InputError, some


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument("images", nargs="+", metavar="IMAGE_OR_DIR")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--threshold", type=float, default=0.5, help="lowest score kept (default: 0.5)"
    )


def run(args: argparse.Namespace) -> None:
    from detbench.console import transcript
    from detbench.files import writing_to
    from detbench.workflows.predict import list_files, predict_files

    with transcript(to_stderr=True), writing_to(args.output):
        files = list_files(args.images, args.output)
        predictor = detbench.Predictor(
            args.checkpoint, threshold=args.threshold, config=args.config, overrides=args.set
        )
        rows, unreadable = predict_files(predictor, files, args.output)
    counts = Counter(row["category_name"] for row in rows)
    found = some([f"{count} {name}" for name, count in counts.most_common()], 10)
    print(
        f"Found {found or 'nothing'} in {len(files) - len(unreadable)} images, scoring "
        f"{args.threshold} or more. Pictures and predictions.json are in {args.output}"
    )
    if unreadable:
        raise InputError(
            f"{len(unreadable)} files could not be read, and were skipped: {some(unreadable)}."
        )
