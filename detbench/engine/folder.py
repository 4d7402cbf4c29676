"""The run's folder."""

import os
import re
from pathlib import Path

from detbench import distributed
from detbench.errors import InputError


def check_output_dir(folder: Path) -> None:
    """Refuse, without writing, a folder that cannot be made or whose files a run would replace."""
    nearest = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(
            f"Cannot write to OUTPUT_DIR {folder}: {nearest} is not a writable folder. Choose "
            "another folder."
        )
    # What only a run writes: the mark of our config or of maskrcnn-benchmark's, and a flat map.
    text = rb'\s*"(?:[^"\\]|\\.)*"\s*'
    marks = {
        "config.yml": rb"(?m)^(_DERIVED_|PATHS_CATALOG):",
        "labels.json": rb"\A\{(%b:%b,?)+\}\s*\Z" % (text, text),
    }
    for name, mark in marks.items():
        if (folder / name).is_file() and not re.search(mark, (folder / name).read_bytes()):
            raise InputError(
                f"Training would overwrite {folder / name}, which no run wrote. Choose another "
                "OUTPUT_DIR, or rename that file."
            )


def make_output_dir(setting: str) -> Path:
    folder = Path(setting)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if distributed.rank() == 0:
            (folder / "log.txt").touch()
    except OSError as error:
        raise InputError(
            f"Cannot write to OUTPUT_DIR {folder}: {error.strerror}. Choose another folder."
        ) from None
    return folder
