"""`detbench predict`: runs a model on image files, and writes pictures and predictions.json."""

import hashlib
import math
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import detbench
from detbench import outputs
from detbench.assembly.standalone import weights_file
from detbench.config.load import load_config
from detbench.console import ProgressBar, log
from detbench.errors import InputError, Stopped, first_line
from detbench.inference.prediction import Prediction
from detbench.inference.predictor import Predictor
from detbench.inference.sources import list_images
from detbench.runs.predictions import JOURNAL, RESULTS, PredictionJournal, file_stamp
from detbench.runs.unmarked import adopt_unmarked_pictures
from detbench.runtime.allocator import freed_memory_kept
from detbench.runtime.shortages import is_out_of_memory
from detbench.runtime.signals import stop_requests
from detbench.weights.sources import fetch

_JPEG_QUALITY = 90


@dataclass
class PredictionSummary:
    image_count: int
    objects_by_class: Counter[str] = field(default_factory=Counter)
    skipped: list[str] = field(default_factory=list)  # These files have no rows.
    without_picture: list[str] = field(default_factory=list)


def predict(
    checkpoint: str,
    sources: list[str],
    output: Path,
    *,
    config: str | None,
    overrides: list[str],
    threshold: float,
) -> PredictionSummary:
    """Predict on each image, or on those that the same command left when it was stopped.

    An image or a picture that fails costs only itself.
    """
    busy = f"Another command is predicting into {output} right now. Wait, or choose another folder."
    with outputs.FolderLock(output / ".predict.lock", busy_message=busy):
        files = _list_files(sources, output)
        pictures = dict(zip(files, picture_paths(files, output), strict=True))
        adopt_unmarked_pictures(output, pictures)
        outputs.claim([output / RESULTS, output / JOURNAL, *pictures.values()])
        identity = _model_identity(checkpoint, config, overrides, threshold)
        predictor = Predictor(checkpoint, threshold=threshold, config=config, overrides=overrides)

        outputs.remove_partial_files(output, "predictions.*")
        for folder in {picture.parent for picture in pictures.values()}:
            outputs.remove_partial_files(folder, "*.jpg")
        journal = PredictionJournal(output, identity)
        summary = PredictionSummary(len(files))
        try:
            _predict_remaining(predictor, pictures, journal, summary)
        except BaseException as error:
            _keep_finished(journal, pictures, output, error)
            raise
        summary.objects_by_class.update(row["category_name"] for row in journal.rows(files))
        if len(summary.skipped) == len(files):
            journal.publish_so_far(files)  # There is nothing to put in place of earlier results.
        else:
            journal.publish(files)
        journal.end()
        return summary


def _list_files(sources: list[str], output: Path) -> list[str]:
    """List each image file once, without the pictures that an earlier call wrote to `output`."""
    files = list(dict.fromkeys(str(file) for file in list_images(sources)))
    folder = output.resolve()
    outside = [file for file in files if folder not in Path(file).resolve().parents]
    names_output = any(Path(source).resolve().is_relative_to(folder) for source in sources)
    was_used_before = outputs.is_ours(output / RESULTS) or outputs.is_ours(output / JOURNAL)
    holds_foreign_images = outside != files and not was_used_before
    if names_output or holds_foreign_images or not outside:
        raise InputError(f"--output {output} holds the images. Choose another folder.")
    return outside


def _model_identity(
    checkpoint: str, config: str | None, overrides: list[str], threshold: float
) -> str:
    """Hash all that decides the results, besides the images."""
    settings = load_config(config, overrides).chosen()
    weights = fetch(weights_file(checkpoint))
    parts = (detbench.__version__, weights.name, file_stamp(weights), settings, threshold)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _predict_remaining(
    predictor: Predictor,
    pictures: dict[str, Path],
    journal: PredictionJournal,
    summary: PredictionSummary,
) -> None:
    remaining = [file for file in pictures if not journal.has_finished(file, pictures[file])]
    done = len(pictures) - len(remaining)
    if done:
        log.info(f"Going on from where this stopped: {done} of {len(pictures)} images are done")
    bar = ProgressBar("predicting", len(pictures), done=done)
    with bar, freed_memory_kept(), stop_requests(math.inf) as stop:
        for file in remaining:
            if stop.signal is not None:
                raise Stopped(stop.signal, advice="")
            stamp = file_stamp(file)
            prediction = _try_to_predict(predictor, file)
            if prediction is None:
                journal.forget(file)
                summary.skipped.append(file)
            else:
                if not _try_to_draw(prediction, pictures[file]):
                    summary.without_picture.append(file)
                journal.add(file, stamp, pictures[file], prediction.to_json())
            bar.advance()


def _try_to_predict(predictor: Predictor, file: str) -> Prediction | None:
    try:
        (prediction,) = predictor(file)
    except InputError as error:
        log.warning(error)
        return None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        log.warning(f"There is too little memory for {file}. Shrink it, or free some.")
        return None
    return prediction


def _try_to_draw(prediction: Prediction, path: Path) -> bool:
    """Write a picture, and tell whether that worked. If not, no earlier picture stays there."""
    try:
        outputs.write_picture(path, prediction.draw(), quality=_JPEG_QUALITY)
    except (InputError, OSError, MemoryError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        log.warning(f"The picture {path} is not written: {cause}")
        with suppress(OSError):
            outputs.delete(path)
        return False
    return True


def _keep_finished(
    journal: PredictionJournal, pictures: dict[str, Path], output: Path, error: BaseException
) -> None:
    """Write out what is done, and say so in a note on the error."""
    done = sum(journal.has_finished(file, picture) for file, picture in pictures.items())
    if done == 0:
        return
    kept_in = JOURNAL
    with suppress(OSError, InputError):  # The disk may be what failed.
        journal.publish_so_far(list(pictures))
        kept_in = RESULTS
    error.add_note(
        f"{done} of {len(pictures)} images are done, and their results are in {output / kept_in}. "
        "The same command goes on from there."
    )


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
