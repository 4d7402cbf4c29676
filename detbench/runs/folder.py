"""The run's folder."""

import errno
import os
import re
import sys
from pathlib import Path
from typing import IO, Self

from detbench import distributed
from detbench.config.node import Config
from detbench.data.loader.batches import TrainLoader
from detbench.errors import InputError
from detbench.files import write_json, write_text
from detbench.report.samples import draw_samples

_TEXT = rb'\s*"(?:[^"\\]|\\.)*"\s*'
# How to tell that a run wrote a file, ours or maskrcnn-benchmark's.
_MARKS = {
    "config.yml": rb"(?m)^(_DERIVED_|PATHS_CATALOG):",
    "validation.jsonl": rb'\A(\{"iteration": |\Z)',
    "labels.json": rb"\A\{(%b:%b,?)+\}\s*\Z" % (_TEXT, _TEXT),
}


class RunFolder:
    """Holds a folder for one live run. Until `claim`, nothing is written there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: IO[bytes] | None = None

    def __enter__(self) -> Self:
        nearest = next(x for x in (self.path, *self.path.resolve().parents) if x.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(
                f"Cannot write to OUTPUT_DIR {self.path}: {nearest} is not a writable folder. "
                "Choose another folder."
            )
        if (self.path / ".lock").exists():
            self._take_lock()
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock:
            self._lock.close()

    def claim(self) -> None:
        """Start to write, after clearing what a killed run left half done."""
        for file, mark in ((self.path / name, mark) for name, mark in _MARKS.items()):
            if file.is_file() and not re.search(mark, file.read_bytes()):
                raise InputError(
                    f"Training would overwrite {file}, which no run wrote. Choose another "
                    "OUTPUT_DIR, or rename that file."
                )
        if distributed.rank() == 0:
            make_output_dir(self.path)
            self._take_lock()
            for partial in self.path.glob(".model_*.partial"):
                partial.unlink()
            for lines in (self.path / f"{name}.jsonl" for name in ("metrics", "validation")):
                if lines.is_file():
                    os.truncate(lines, lines.read_bytes().rfind(b"\n") + 1)

    def describe(self, cfg: Config, feed: TrainLoader) -> None:
        if distributed.rank() == 0:
            examples = feed.make_batch.dataset
            write_text(self.path / "config.yml", cfg.to_yaml())
            write_json(self.path / "labels.json", examples.names_by_id(), indent=2)
            count = min(cfg.SOLVER.IMS_PER_BATCH * cfg.SOLVER.MAX_ITER, 4)
            draw_samples(feed.make_batch, feed.sampler.plans(), self.path / "samples", count)

    def _take_lock(self) -> None:
        if self._lock or distributed.rank() > 0 or sys.platform == "win32":
            return
        import fcntl

        lock = self._lock = (self.path / ".lock").open("ab")
        try:
            # Unlike flock, this ends with its process, though forked loader workers linger.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Else the file system has no locks.
                lock.close()
                raise InputError(
                    f"Another run is training in OUTPUT_DIR {self.path} right now. Wait for it, "
                    "stop it, or choose another OUTPUT_DIR."
                ) from None


def make_output_dir(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "log.txt").touch()
    except OSError as error:
        raise InputError(
            f"Cannot write to OUTPUT_DIR {folder}: {error.strerror}. Choose another folder."
        ) from None
    return folder
