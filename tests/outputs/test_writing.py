"""A write is whole, or it fails and leaves what was there."""

import resource
import signal
from contextlib import contextmanager

import cv2
import numpy as np
import pytest
from PIL import Image

from detbench import outputs
from detbench.errors import InputError


@contextmanager
def file_size_limit(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_a_picture_that_stops_short_fails_and_spares_the_earlier_one(name, tmp_path):
    outputs.write_picture(tmp_path / name, Image.new("RGB", (8, 8)))
    before = (tmp_path / name).read_bytes()
    noise = Image.effect_noise((200, 200), 60).convert("RGB")
    with file_size_limit(2000), pytest.raises(OSError, match="too large"):
        outputs.write_picture(tmp_path / name, noise)
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == {name: before}


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_the_mark_changes_no_pixel(name, tmp_path):
    picture = Image.effect_noise((40, 30), 60).convert("RGB")
    outputs.write_picture(tmp_path / name, picture)
    picture.save(tmp_path / f"plain_{name}")
    marked, plain = (cv2.imread(str(tmp_path / x)) for x in (name, f"plain_{name}"))
    assert marked.shape == (30, 40, 3) and np.array_equal(marked, plain)


def test_the_longest_name_can_be_written(tmp_path):
    path = tmp_path / ("a" * 251 + ".jpg")
    outputs.write_picture(path, Image.new("RGB", (8, 8)))
    assert outputs.is_ours(path)


def test_a_link_that_leads_nowhere_is_not_replaced(tmp_path):
    (tmp_path / "log.txt").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match=r"log\.txt"):
        outputs.append(tmp_path / "log.txt", b"line\n")
    assert not (tmp_path / "elsewhere").exists()


def test_a_lock_keeps_out_a_second_command_and_leaves_nothing(tmp_path):
    file = tmp_path / "new" / "deeper" / ".lock"
    with outputs.FolderLock(file, busy_message="first"):
        with pytest.raises(InputError, match="busy"), outputs.FolderLock(file, busy_message="busy"):
            pass
        assert file.exists()
    assert not list(tmp_path.iterdir())
