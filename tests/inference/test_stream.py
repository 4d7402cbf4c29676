"""`Predictor.stream`."""

import threading
from itertools import count, islice

import numpy as np
import pytest
import torch
from PIL import Image
from support.helpers import ROOT

from detbench import Predictor
from detbench.data.images.decode import read_image
from detbench.errors import InputError


@pytest.fixture(scope="module")
def predictor():
    return Predictor(ROOT / "tests/format_1/model_0000002.pth", threshold=0)


@pytest.fixture
def files(shapes):
    return sorted(shapes.with_suffix("").glob("*.jpg"))[:3]


def test_a_stream_gives_what_separate_calls_give(predictor, files):
    sources = [files[0], np.asarray(Image.open(files[1])), Image.open(files[2])]
    expected = [predictor(source)[0].to_json() for source in sources]
    assert all(expected)

    streamed = predictor.stream(sources[0], sources[1:])
    assert [prediction.to_json() for prediction in streamed] == expected
    assert [prediction.to_json() for prediction in predictor(*sources)] == expected


def test_a_frame_is_taken_only_when_its_prediction_is_asked_for(predictor):
    taken = []

    def camera():
        for number in count():
            assert number < 10, "The stream reads ahead."
            taken.append(number)
            yield np.zeros((64, 96, 3), np.uint8)

    stream = predictor.stream(camera())
    assert taken == []
    next(stream)
    assert taken == [0]
    assert len(list(islice(stream, 2))) == 2
    assert taken == [0, 1, 2]


def test_a_bad_source_fails_only_when_it_is_reached(predictor, files, tmp_path):
    stream = predictor.stream(files[0], tmp_path / "missing.jpg")
    assert next(stream).file == str(files[0])
    with pytest.raises(InputError, match="does not exist"):
        next(stream)


def test_a_paused_stream_leaves_gradients_enabled(predictor, files):
    stream = predictor.stream(files)
    next(stream)
    assert torch.is_grad_enabled()


def test_the_next_file_is_read_while_this_one_is_predicted_on(predictor, files, monkeypatch):
    has_read = {file: threading.Event() for file in files}

    def watched(file, **options):
        has_read[file].set()
        return read_image(file, **options)

    monkeypatch.setattr("detbench.inference.predictor.read_image", watched)
    stream = predictor.stream(files)
    next(stream)
    assert has_read[files[1]].wait(10) and not has_read[files[2]].is_set()


def test_on_error_is_told_of_a_bad_file_and_the_stream_goes_on(predictor, files, tmp_path):
    (tmp_path / "bad.jpg").write_text("no image")
    failures = {}
    stream = predictor.stream(tmp_path / "bad.jpg", files[0], on_error=failures.__setitem__)
    assert [found.file for found in stream] == [str(files[0])]
    assert isinstance(failures[str(tmp_path / "bad.jpg")], InputError)
