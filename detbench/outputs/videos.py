"""Marks an MP4 file with a checksum of its content, in a last box of a kind that players skip."""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

_CHUNK_BYTES = 2**20


def with_mark(draft: Path) -> Iterator[bytes]:
    """Yield a file's content in chunks, and then its mark."""
    checksum = 0
    for chunk in _chunks(draft, draft.stat().st_size):
        checksum = zlib.crc32(chunk, checksum)
        yield chunk
    yield _mark(checksum)


def has_mark(path: Path) -> bool:
    length = max(0, path.stat().st_size - len(_mark(0)))
    with path.open("rb") as file:
        file.seek(length)
        mark = file.read()
    if b"detbench" not in mark:
        return False
    checksum = 0
    for chunk in _chunks(path, length):
        checksum = zlib.crc32(chunk, checksum)
    return mark == _mark(checksum)


def _chunks(path: Path, length: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        for start in range(0, length, _CHUNK_BYTES):
            yield file.read(min(_CHUNK_BYTES, length - start))


def _mark(checksum: int) -> bytes:
    box = b"free" + b"detbench %08x" % checksum
    return struct.pack(">I", len(box) + 4) + box
