"""A folder of results that can be computed again, with a limit on its size.

Any process may read, write or delete any entry at any time. Whatever goes wrong is only a miss.
"""

import os
import re
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

from detbench.outputs.writing import replacing_unchecked

_SUFFIX = ".features"
# An entry, or what a killed writer has left of one. No other file is counted or deleted.
_OUR_NAMES = re.compile(r"[0-9a-f]{64}\.features|\.[0-9a-f]+\.features\.[0-9a-f]+\.partial")
_CHECKSUM_BYTES = 4
_SPARE_DISK_BYTES = 2 * 2**30  # are left free, so that checkpoints still fit
_SHARE_PER_LOOK = 0.01  # of the limit, that a process writes before it measures the folder again


class Store:
    """Keeps bytes under SHA-256 digests, and drops those that were used longest ago."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self.max_bytes = max_bytes
        self._room = 0  # what this process may write before it looks at the folder again

    def read(self, key: str, length: int) -> memoryview | None:
        """Return an entry of the given length, or None if it is absent or damaged."""
        path = self._path(key)
        content = memoryview(bytearray(length))
        try:
            with path.open("rb") as file:
                is_whole = file.readinto(content) == length
                checksum = file.read(_CHECKSUM_BYTES)
        except OSError:
            return None
        with suppress(OSError):  # A store that cannot be written to still serves.
            os.utime(path)
        return content if is_whole and checksum == _checksum(key, content) else None

    def write(self, key: str, content: memoryview) -> bool:
        """Keep an entry, and tell whether that was possible."""
        size = content.nbytes + _CHECKSUM_BYTES
        with suppress(OSError):
            # Only its owner may read it, since features show what the images do.
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if size > self._room:
                self._room = self._make_room(max(size, int(_SHARE_PER_LOOK * self.max_bytes)))
            if size > self._room:
                return False
            self._room -= size
            with replacing_unchecked(self._path(key), durable=False) as file:
                file.write(content)
                file.write(_checksum(key, content))
            return True
        return False

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}{_SUFFIX}"

    def _make_room(self, wanted: int) -> int:
        """Delete old entries until so many bytes fit. Return how many of them do."""
        entries = []
        for path in self.folder.iterdir():
            if _OUR_NAMES.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        used = sum(size for _, size, _ in entries)
        limit = min(self.max_bytes, used + shutil.disk_usage(self.folder).free - _SPARE_DISK_BYTES)
        for _, size, path in sorted(entries):
            if used + wanted <= limit:
                break
            path.unlink(missing_ok=True)
            used -= size
        return min(wanted, limit - used)


def _checksum(key: str, content: memoryview) -> bytes:
    """It covers the key too, so an entry under another's name is damaged."""
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(_CHECKSUM_BYTES)
