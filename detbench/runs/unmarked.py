"""Recognises the pictures that `predict` wrote in release 0.1.0, which carry no mark."""

import os
from pathlib import Path

from detbench import outputs
from detbench.data.images.decode import read_image
from detbench.errors import InputError
from detbench.files import read_json
from detbench.outputs.pictures import is_release_jpeg, look_alike, size_of
from detbench.report.drawing import draw
from detbench.runs.predictions import RESULTS

_QUALITY = 90


def adopt_unmarked_pictures(output: Path, pictures: dict[str, Path]) -> None:
    """Mark those of the pictures that an earlier call drew of these very images.

    Args:
        pictures: where each image file's picture goes.
    """
    unmarked = {
        file: picture
        for file, picture in pictures.items()
        if os.path.isfile(picture)
        and is_release_jpeg(picture, quality=_QUALITY)
        and not outputs.is_ours(picture)
    }
    results = output / RESULTS
    if not unmarked or not outputs.is_ours(results) or results.stat().st_size == 0:
        return
    with_objects = {os.path.basename(row["file"]) for row in read_json(results, "results file")}
    for file, picture in unmarked.items():
        if _is_drawing_of(picture, file, has_objects=os.path.basename(file) in with_objects):
            outputs.adopt_picture(picture)


def _is_drawing_of(picture: Path, file: str, *, has_objects: bool) -> bool:
    """Without objects, a drawing is the image itself. With them, only its size is known."""
    try:
        blank = draw(read_image(Path(file)), [])
    except InputError:
        return False
    if has_objects:
        return size_of(picture) == blank.size
    return look_alike(picture, outputs.encode_picture(blank, ".jpg", quality=_QUALITY))
