"""The run's folder."""

from pathlib import Path

from detbench import distributed
from detbench.errors import InputError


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
