"""Locks a run's folder, and makes sure that training overwrites no one else's files in it."""

import errno
import os
import re
from pathlib import Path
from typing import Self

import filelock

from detbench import distributed
from detbench.errors import InputError

_JSON_STRING = rb'\s*"(?:[^"\\]|\\.)*"\s*'
# For each file that training overwrites, a pattern that matches only if a run wrote it. That may
# be a run of maskrcnn-benchmark.
_WRITTEN_BY_A_RUN = {
    "config.yml": rb"(?m)^(_DERIVED_|PATHS_CATALOG):",
    "validation.jsonl": rb'\A(\{"iteration": |\Z)',
    "labels.json": rb"\A\{(%b:%b,?)+\}\s*\Z" % (_JSON_STRING, _JSON_STRING),
}
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


class RunFolder:
    """Holds a folder for one live run. Until `claim`, nothing is written there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # A lock that is only a marker file would outlive a run that is killed.
        self._lock = filelock.FileLock(path / ".lock", fallback_to_soft=False)

    def __enter__(self) -> Self:
        ancestors = (self.path, *self.path.resolve().parents)
        nearest = next(path for path in ancestors if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(
                f"Cannot write to OUTPUT_DIR {self.path}: {nearest} is not a writable folder. "
                "Choose another folder."
            )
        if (self.path / ".lock").exists():
            self._take_lock()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def claim(self) -> None:
        """Make the folder and lock it, and clear what a killed run has left half done."""
        self._refuse_foreign_files()
        if distributed.rank() > 0:
            return
        make_output_dir(self.path)
        self._take_lock()
        for unfinished in self.path.glob(".model_*.partial"):
            unfinished.unlink()
        for name in ("metrics.jsonl", "validation.jsonl"):
            _drop_unfinished_line(self.path / name)

    def _refuse_foreign_files(self) -> None:
        for name, pattern in _WRITTEN_BY_A_RUN.items():
            file = self.path / name
            if file.is_file() and not re.search(pattern, file.read_bytes()):
                raise InputError(
                    f"Training would overwrite {file}, which no run wrote. Choose another "
                    "OUTPUT_DIR, or rename that file."
                )

    def _take_lock(self) -> None:
        if self._lock.is_locked or distributed.rank() > 0:
            return
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another run is training in OUTPUT_DIR {self.path} right now. Wait for it, "
                "stop it, or choose another OUTPUT_DIR."
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS_HERE:
                raise


def make_output_dir(folder: Path) -> Path:
    """Make the folder with an empty log in it, or explain why that fails."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "log.txt").touch()
    except OSError as error:
        raise InputError(
            f"Cannot write to OUTPUT_DIR {folder}: {error.strerror}. Choose another folder."
        ) from None
    return folder


def _drop_unfinished_line(file: Path) -> None:
    if file.is_file():
        os.truncate(file, file.read_bytes().rfind(b"\n") + 1)
