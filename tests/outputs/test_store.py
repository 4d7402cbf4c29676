"""The store gives back what was put in, or nothing, and keeps within its limit."""

import errno
import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from detbench.outputs.store import Store

LENGTH = 1000


def key(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def content(number):
    return memoryview(bytes([number]) * LENGTH)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: data[:-1],
        lambda data, other: data[: LENGTH // 2],
        lambda data, other: b"",
        lambda data, other: bytes(len(data)),
        lambda data, other: data[:7] + b"x" + data[8:],
        lambda data, other: other,
    ],
)
def test_a_damaged_entry_is_a_miss_and_can_be_written_again(damage, tmp_path):
    store = Store(tmp_path, 10**6)
    for number in (1, 2):
        store.write(key(number), content(number))
    file, other = (tmp_path / f"{key(number)}.features" for number in (1, 2))
    file.write_bytes(damage(file.read_bytes(), other.read_bytes()))
    assert store.read(key(1), LENGTH) is None
    store.write(key(1), content(1))
    assert store.read(key(1), LENGTH) == content(1)


def test_it_drops_what_was_used_longest_ago_and_nothing_foreign(tmp_path):
    (tmp_path / "notes.features").write_bytes(b"mine")
    left_by_a_kill = tmp_path / f".{key(9)[:40]}.features.0123abcd.partial"
    left_by_a_kill.write_bytes(bytes(LENGTH))
    os.utime(left_by_a_kill, (0, 0))
    limit = 3 * LENGTH + 100
    store = Store(tmp_path, limit)
    for number in (1, 2, 3):
        store.write(key(number), content(number))
        os.utime(tmp_path / f"{key(number)}.features", (number, number))
    store.read(key(1), LENGTH)
    store.write(key(4), content(4))

    assert [n for n in (1, 2, 3, 4) if store.read(key(n), LENGTH)] == [1, 3, 4]
    assert size_of(tmp_path) <= limit
    assert not left_by_a_kill.exists()
    assert (tmp_path / "notes.features").read_bytes() == b"mine"


def test_it_leaves_room_on_the_disk(tmp_path, monkeypatch):
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=2**30)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: nearly_full)
    Store(tmp_path, 10**6).write(key(1), content(1))
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", full)
    Store(tmp_path, 10**6).write(key(1), content(1))
    assert not list(tmp_path.iterdir())


def test_writers_that_share_a_small_store_never_read_anothers_entry(tmp_path):
    def hits(start):
        store, count = Store(tmp_path, 6 * LENGTH), 0
        for turn in range(start, start + 200):
            number = turn % 8
            store.write(key(number), content(number))
            found = store.read(key(number), LENGTH)
            assert found is None or found == content(number)
            count += found is not None
        return count

    with ThreadPoolExecutor(3) as pool:
        assert min(pool.map(hits, range(3))) > 0
