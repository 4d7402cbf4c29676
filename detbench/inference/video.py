"""Reads video files, through OpenCV's FFmpeg."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from detbench.console import log
from detbench.data.images.resize import Pixels
from detbench.errors import InputError

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv"}

_DEFAULT_RATE = 25.0  # for a file that states none
_STATED_LENGTH_TOLERANCE = 0.02  # Many containers only estimate their number of frames.


class Frame(NamedTuple):
    pixels: Pixels
    number: int  # from 0
    time: float  # in seconds


class VideoHeader(NamedTuple):
    frames: int  # 0 if the file does not say
    rate: float  # frames per second


def is_video(file: str) -> bool:
    return Path(file).suffix.lower() in VIDEO_SUFFIXES


def read_video_header(file: str) -> VideoHeader:
    with _opened(file) as capture:
        return _header(capture)


def read_frames(file: str, every: int) -> Iterator[Frame]:
    """Yield frames 0, `every`, and so on, turned as a player shows them, up to any damage."""
    with _opened(file) as capture:
        time = 0.0
        for number in count():
            if not capture.grab():
                break
            time = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            if number % every == 0:
                is_decoded, bgr = capture.retrieve()
                if not is_decoded:
                    break
                pixels = np.asarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), np.uint8)
                yield Frame(pixels, number, round(time, 6))
        if number == 0:
            raise _unreadable(file)
        _warn_if_cut_short(file, _header(capture), frames=number, last_time=time)


@contextmanager
def _opened(file: str) -> Iterator[cv2.VideoCapture]:
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # It has a line for each damaged block.
    # FFmpeg would take the start of a relative path like `cam:1.mp4` for a protocol.
    capture = cv2.VideoCapture(os.fsencode(os.path.abspath(file)), cv2.CAP_FFMPEG)  # type: ignore[call-overload]
    try:
        if not capture.isOpened():
            raise _unreadable(file)
        yield capture
    finally:
        capture.release()


def _header(capture: cv2.VideoCapture) -> VideoHeader:
    rate = capture.get(cv2.CAP_PROP_FPS)
    frames = max(0, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))
    return VideoHeader(frames, rate if rate > 0 else _DEFAULT_RATE)


def _unreadable(file: str) -> InputError:
    return InputError(
        f"No frame of the video {file} can be read. It is damaged, or in a codec that OpenCV "
        "lacks. If it plays, convert it to H.264 in an .mp4 file."
    )


def _warn_if_cut_short(file: str, header: VideoHeader, *, frames: int, last_time: float) -> None:
    """A video whose rate varies may have fewer frames than stated, but lasts as long."""
    reached = max(frames, round(last_time * header.rate) + 1)
    if reached < (1 - _STATED_LENGTH_TOLERANCE) * header.frames:
        log.warning(
            f"{file} ends after {frames} frames, where its header gives {header.frames}. It is "
            "probably damaged. The frames up to there are kept."
        )
