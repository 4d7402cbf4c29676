"""`detbench predict`."""

import argparse
import os
from collections import Counter
from pathlib import Path

import detbench
from detbench.cli.arguments import add_checkpoint_arguments
from detbench.errors import InputError, some


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument("images", nargs="+", metavar="IMAGE_OR_DIR")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--threshold", type=float, default=0.5, help="least score (default: 0.5)")


def run(args: argparse.Namespace) -> None:
    from detbench.console import ProgressBar, log, transcript
    from detbench.files import write_json, writing_to
    from detbench.inference.sources import list_images
    from detbench.runtime.allocator import freed_memory_kept

    with transcript(to_stderr=True), writing_to(args.output):
        files = list(dict.fromkeys(map(str, list_images(args.images))))
        # An earlier call may have left its pictures in a folder that is searched.
        output = args.output.resolve()
        fresh = [x for x in files if output not in Path(x).resolve().parents]
        named = any(Path(x).resolve().is_relative_to(output) for x in args.images)
        if named or not fresh or (fresh != files and not (output / "predictions.json").exists()):
            raise InputError(f"--output {args.output} holds the images. Choose another folder.")
        options = {"threshold": args.threshold, "config": args.config, "overrides": args.set}
        predictor = detbench.Predictor(args.checkpoint, **options)
        rows, failed = list[dict[str, object]](), []
        args.output.mkdir(parents=True, exist_ok=True)
        write_json(args.output / "predictions.json", rows)  # It marks the folder as ours.
        with ProgressBar("predicting", len(fresh)) as bar, freed_memory_kept():
            for file, picture in zip(fresh, picture_paths(fresh, args.output), strict=True):
                try:
                    (found,) = predictor(file)
                    picture.parent.mkdir(parents=True, exist_ok=True)
                    found.draw().save(picture, quality=90)
                    rows += found.to_json()
                except InputError as error:
                    log.warning(error)
                    failed.append(file)
                bar.advance()
        write_json(args.output / "predictions.json", rows)
    counts = Counter(row["category_name"] for row in rows).most_common()
    print(
        f"Found {some((f'{n} {name}' for name, n in counts), 10) or 'nothing'} in "
        f"{len(fresh) - len(failed)} images, scoring {args.threshold} or more. Pictures and "
        f"predictions.json are in {args.output}"
    )
    if failed:
        raise InputError(
            f"{len(failed)} files could not be read, and were skipped: {some(failed)}."
        )


def picture_paths(files: list[str], output: Path) -> list[Path]:
    """Keep the folders in which the files differ, so that files of one name stay apart."""
    paths = [Path(os.path.abspath(file)) for file in files]
    common, taken = os.path.commonpath([x.parent for x in paths]), dict[str, Path]()
    for path in paths:
        target = output / path.relative_to(common).with_suffix(".jpg")
        while str(target).casefold() in taken:  # a.png beside a.jpg
            target = target.with_stem(f"{target.stem}_{path.suffix[1:]}")
        taken[str(target).casefold()] = target
    return list(taken.values())
