"""Encodes pictures as a video, through OpenCV's FFmpeg."""

from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from PIL import Image

from detbench.errors import InputError
from detbench.outputs.writing import write_video


class VideoWriter:
    """Collects pictures of one size. `save` makes them an .mp4 file, and `close` cleans up."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._folder = TemporaryDirectory(prefix="detbench-")
        self._draft = Path(self._folder.name, "draft.mp4")
        self._encoder = cv2.VideoWriter()
        self._frames = 0

    def add(self, picture: Image.Image) -> None:
        if self._frames == 0:
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            self._encoder.open(str(self._draft), cv2.CAP_FFMPEG, codec, self._rate, picture.size)
        self._encoder.write(cv2.cvtColor(np.asarray(picture), cv2.COLOR_RGB2BGR))
        self._frames += 1

    def save(self, path: Path) -> None:
        self._encoder.release()
        # OpenCV reports no failure to write, so the draft is read back.
        draft = cv2.VideoCapture(str(self._draft), cv2.CAP_FFMPEG)
        frames_written = draft.get(cv2.CAP_PROP_FRAME_COUNT)
        draft.release()
        if frames_written != self._frames:
            raise InputError(
                f"The frames are too large for MPEG-4, or {self._draft.parent} is full."
            )
        write_video(path, self._draft)

    def close(self) -> None:
        self._encoder.release()
        self._folder.cleanup()
