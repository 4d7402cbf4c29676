"""Keeps two commands from working in one folder at the same time."""

import errno
import os
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Self

import filelock

from detbench.errors import InputError
from detbench.outputs.ownership import claim

_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


class FolderLock:
    """Makes a folder, and locks it through a file in it. Take it before reading the folder.

    On leaving, it removes the file, and the empty folders that it has made. So a command that
    refuses its input leaves nothing behind.
    """

    def __init__(self, file: Path, *, busy_message: str, wait_seconds: float = 0) -> None:
        """`wait_seconds` is how long another command may take to leave the folder."""
        self._file = file
        self._busy_message = busy_message
        self._wait_seconds = wait_seconds
        # A lock that is only a marker file would outlive a command that is killed.
        self._lock = filelock.FileLock(file, fallback_to_soft=False)
        self._made_folders: list[Path] = []  # innermost first
        self._keeps_file = False

    def __enter__(self) -> Self:
        claim([self._file])
        self._made_folders = list(takewhile(lambda x: not os.path.lexists(x), self._file.parents))
        self._file.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=self._wait_seconds)
        except filelock.Timeout:
            raise InputError(self._busy_message) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS_HERE:
                raise
        return self

    def keep_file(self) -> None:
        """Leave the lock's file in place at the end."""
        self._keeps_file = True

    def __exit__(self, *_: object) -> None:
        if not self._keeps_file:
            # While it is held, so that no other command has taken it. Windows does not allow that.
            with suppress(OSError):
                self._file.unlink()
        self._lock.release()
        for folder in self._made_folders:
            with suppress(OSError):  # It is not empty.
                folder.rmdir()
