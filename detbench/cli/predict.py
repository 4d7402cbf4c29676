"""`detbench predict`."""

import argparse
from pathlib import Path

from detbench.cli.common.arguments import add_checkpoint_arguments, split_off_overrides
from detbench.errors import InputError, some
from detbench.terminal import say

_CLASSES_NAMED = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument(
        "images", nargs="+", metavar="IMAGE_OR_DIR", help="then, config keys to change: KEY VALUE"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--threshold", type=float, default=0.5, help="lowest score kept (default: 0.5)"
    )


def run(args: argparse.Namespace) -> None:
    from detbench.console import transcript
    from detbench.outputs import writing_to
    from detbench.workflows.predict import predict

    sources, overrides = split_off_overrides(args.images)
    if not sources:
        raise InputError(f"There is no image or folder called {args.images[0]}.")
    with transcript(to_stderr=True), writing_to(args.output):
        summary = predict(
            args.checkpoint,
            sources,
            args.output,
            config=args.config,
            overrides=args.set + overrides,
            threshold=args.threshold,
        )
    counts = [f"{count} {name}" for name, count in summary.objects_by_class.most_common()]
    say(
        f"Found {some(counts, _CLASSES_NAMED) or 'nothing'} in "
        f"{summary.image_count - len(summary.skipped)} images, scoring {args.threshold} or more. "
        f"Pictures and predictions.json are in {args.output}"
    )
    failures = []
    if files := summary.skipped:
        failures.append(f"{len(files)} files could not be read, and were skipped: {some(files)}.")
    if files := summary.without_picture:
        failures.append(f"{len(files)} images have their results, but no picture: {some(files)}.")
    if failures:
        raise InputError(" ".join(failures))
