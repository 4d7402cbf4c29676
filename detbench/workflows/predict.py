"""`detbench predict`: runs a model on image files, and writes pictures and predictions.json."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from detbench.console import ProgressBar, log
from detbench.errors import InputError
from detbench.files import write_json
from detbench.inference.predictor import Predictor
from detbench.inference.sources import list_images
from detbench.runtime.allocator import freed_memory_kept

_RESULTS = "predictions.json"
_JPEG_QUALITY = 90


class PredictionSummary(NamedTuple):
    rows: list[dict[str, Any]]  # as in predictions.json
    unreadable: list[str]


def list_files(sources: list[str], output: Path) -> list[str]:
    """List each image file once, without the pictures that an earlier call wrote to `output`."""
    files = list(dict.fromkeys(str(file) for file in list_images(sources)))
    folder = output.resolve()
    outside = [file for file in files if folder not in Path(file).resolve().parents]
    names_output = any(Path(source).resolve().is_relative_to(folder) for source in sources)
    holds_foreign_images = outside != files and not (folder / _RESULTS).exists()
    if names_output or holds_foreign_images or not outside:
        raise InputError(f"--output {output} holds the images. Choose another folder.")
    return outside


def predict_files(predictor: Predictor, files: list[str], output: Path) -> PredictionSummary:
    """Predict on each file, and write the results. A file that cannot be read is skipped."""
    summary = PredictionSummary(rows=[], unreadable=[])
    output.mkdir(parents=True, exist_ok=True)
    write_json(output / _RESULTS, [])  # It marks the folder as ours.
    with ProgressBar("predicting", len(files)) as bar, freed_memory_kept():
        for file, picture in zip(files, picture_paths(files, output), strict=True):
            try:
                (prediction,) = predictor(file)
                picture.parent.mkdir(parents=True, exist_ok=True)
                prediction.draw().save(picture, quality=_JPEG_QUALITY)
                summary.rows.extend(prediction.to_json())
            except InputError as error:
                log.warning(error)
                summary.unreadable.append(file)
            bar.advance()
    write_json(output / _RESULTS, summary.rows)
    return summary


def picture_paths(files: list[str], output: Path) -> list[Path]:
    """Choose a distinct path under `output` for each file's picture.

    The folders in which the files differ are kept, so that files of one name stay apart.
    """
    paths = [Path(os.path.abspath(file)) for file in files]
    common_folder = os.path.commonpath([path.parent for path in paths])
    taken: set[str] = set()  # in lower case, since some file systems ignore case
    pictures = []
    for path in paths:
        picture = output / path.relative_to(common_folder).with_suffix(".jpg")
        while str(picture).casefold() in taken:  # a.png beside a.jpg
            picture = picture.with_stem(f"{picture.stem}_{path.suffix[1:]}")
        taken.add(str(picture).casefold())
        pictures.append(picture)
    return pictures
