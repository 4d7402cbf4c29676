"""Predicts on the files that remain to be done, and then writes the results of all."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import detbench
from detbench import outputs
from detbench.assembly.standalone import weights_file
from detbench.config.load import load_config
from detbench.console import ProgressBar, log
from detbench.errors import InputError, Stopped
from detbench.inference.predictor import Predictor
from detbench.inference.prelabels import FORMATS
from detbench.inference.prelabels.labels import LabelledImage, Object
from detbench.inference.video import is_video, read_video_header
from detbench.runs.predictions import JOURNAL, RESULTS, PredictionJournal, file_stamp
from detbench.runtime.allocator import freed_memory_kept
from detbench.runtime.overlap import OneBehind
from detbench.runtime.signals import stop_requests
from detbench.weights.sources import fetch
from detbench.workflows.predict import places
from detbench.workflows.predict.writer import ResultWriter

# Beside pre-labels, a picture must not have its image's name, or it would be taken for that image.
_DRAWN = ".drawn"
_MAX_OVERLAPPED_PIXELS = 50_000_000  # The model waits while a larger image is drawn, for memory.


@dataclass(frozen=True)
class Request:
    """What `detbench predict` was asked for."""

    checkpoint: str
    sources: list[str]
    output: Path
    config: str | None
    overrides: list[str]
    threshold: float | Literal["best"]
    classes: list[str] | None
    every: int
    with_pictures: bool
    format: str | None


@dataclass
class PredictionSummary:
    threshold: float
    image_count: int = 0  # with the videos' frames
    objects_by_class: Counter[str] = field(default_factory=Counter)
    skipped: list[str] = field(default_factory=list)  # These files could not be read to their end.
    without_picture: list[str] = field(default_factory=list)
    labels: Path | None = None


def predict(request: Request) -> PredictionSummary:
    """Predict on each file, or on those that the same command left when it was stopped.

    A file or a picture that fails costs only itself.
    """
    output = request.output
    busy = f"Another command is predicting into {output} right now. Wait, or choose another folder."
    with outputs.FolderLock(output / ".predict.lock", busy_message=busy):
        files = places.list_files(request.sources, output)
        names = places.relative_names(files)
        pictures = _claim_outputs(request, names)
        predictor = Predictor(
            request.checkpoint,
            threshold=request.threshold,
            config=request.config,
            overrides=request.overrides,
            only=request.classes,
        )

        outputs.remove_partial_files(output, "predictions.*")
        for folder, suffix in {(picture.parent, picture.suffix) for picture in pictures.values()}:
            outputs.remove_partial_files(folder, f"*{suffix}")
        if request.format:
            for earlier_picture in places.picture_paths(files, output).values():
                outputs.delete(earlier_picture)
        journal = PredictionJournal(output, _identity(request, predictor.threshold))
        videos = [file for file in files if request.format and is_video(file)]
        frames = {file: output / places.FRAMES / names[file] for file in videos}
        writer = ResultWriter(journal, files, pictures=pictures, frames=frames, every=request.every)
        summary = PredictionSummary(predictor.threshold, without_picture=writer.without_picture)

        def is_finished(file: str) -> bool:
            return journal.has_finished(file, pictures.get(file))

        remaining = [file for file in files if not is_finished(file)]
        for file in remaining:
            journal.forget(file)
        if done := len(files) - len(remaining):
            log.info(f"Going on from where this stopped: {done} of {_counted(files)} are done")
        try:
            summary.skipped = _predict_on(remaining, predictor, writer, every=request.every)
            _publish(request, journal, names, predictor.classes, summary)
        except BaseException as error:
            _keep_finished(journal, files, sum(map(is_finished, files)), output, error)
            raise
        journal.end()
        return summary


def _claim_outputs(request: Request, names: dict[str, Path]) -> dict[str, Path]:
    """Refuse what would harm a file of the user's, and return where each picture goes."""
    output = request.output
    pictures = {}
    if request.with_pictures:
        pictures = places.picture_paths(list(names), output, infix=_DRAWN if request.format else "")
    labels = []
    if request.format:
        places.check_labels_can_be_named(names)
        labels = FORMATS[request.format].claimed(output, list(names.values()))
    outputs.claim([output / RESULTS, output / JOURNAL, *pictures.values(), *labels])
    return pictures


def _identity(request: Request, threshold: float) -> str:
    """Hash all that decides the results, besides the images."""
    settings = load_config(request.config, request.overrides).chosen()
    weights = fetch(weights_file(request.checkpoint))
    parts = [detbench.__version__, weights.name, file_stamp(weights), settings, threshold]
    parts += [request.classes, request.every, bool(request.format)]
    return hashlib.sha256(ascii(tuple(parts)).encode()).hexdigest()


def _predict_on(
    files: list[str], predictor: Predictor, writer: ResultWriter, *, every: int
) -> list[str]:
    """Write each prediction while the model makes the next. Return the files that were skipped."""
    skipped = []

    def skip(file: str, error: InputError) -> None:
        log.warning(error)
        skipped.append(file)

    total = sum(_images_in(file, every) for file in files)
    with (
        ProgressBar("predicting", total, logged=True) as bar,
        freed_memory_kept(),
        stop_requests(math.inf) as stop,
        closing(writer),
        OneBehind() as background,
        closing(predictor.stream(files, every=every, on_error=skip)) as stream,
    ):
        for prediction in stream:
            background.submit(partial(writer.add, prediction))
            if math.prod(prediction.size) > _MAX_OVERLAPPED_PIXELS:
                background.wait()
            bar.advance()
            if stop.signal is not None:
                raise Stopped(stop.signal, advice="")
        background.submit(writer.finish)
    return skipped


def _counted(files: list[str]) -> str:
    return f"{len(files)} {'files' if any(map(is_video, files)) else 'images'}"


def _images_in(file: str, every: int) -> int:
    if is_video(file):
        with suppress(InputError):  # The stream reports it.
            return math.ceil(read_video_header(file).frames / every)
    return 1


def _publish(
    request: Request,
    journal: PredictionJournal,
    names: dict[str, Path],
    classes: list[str],
    summary: PredictionSummary,
) -> None:
    """Write `predictions.json` and the pre-labels, and count what they hold."""
    files = list(names)
    for image in journal.images(files):
        summary.image_count += 1
        summary.objects_by_class.update(row["category_name"] for row in image.rows)
    if summary.image_count == 0:
        journal.publish_so_far(files)  # There is nothing to put in place of earlier results.
        return
    journal.publish(files)
    if request.format:
        images = partial(_labelled_images, journal, names, request.output)
        summary.labels = FORMATS[request.format].write(request.output, images, classes)


def _labelled_images(
    journal: PredictionJournal, names: dict[str, Path], output: Path
) -> Iterator[LabelledImage]:
    for image in journal.images(names):
        name = names[image.file]
        file = Path(image.file)
        if image.frame is not None:
            name = places.frame_name(name, image.frame)
            file = output / places.FRAMES / name
        objects = [Object.of(row) for row in image.rows]
        yield LabelledImage(file.parent.resolve() / file.name, name, image.size, objects)


def _keep_finished(
    journal: PredictionJournal, files: list[str], done: int, output: Path, error: BaseException
) -> None:
    """Write out what is done, and say so in a note on the error."""
    if done == 0:
        return
    kept_in = JOURNAL
    with suppress(OSError, InputError):  # The disk may be what failed.
        journal.publish_so_far(files)
        kept_in = RESULTS
    error.add_note(
        f"{done} of {_counted(files)} are done, and their results are in {output / kept_in}. "
        "The same command goes on from there."
    )
