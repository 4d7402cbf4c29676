"""A reader of another format only translates. Listing it gives its records the usual repairs."""

import copy
import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from detbench.data import readers
from detbench.data.annotations.records import CocoRecords
from detbench.data.dataset import open_datasets


def read_triangles(location):
    """Read rows of `image, class, x, y, width, height`. Each mask is half of its box."""
    if location.file.suffix != ".csv":
        return None
    annotations = []
    for image, category, *numbers in csv.reader(location.file.read_text().splitlines()):
        x, y, width, height = map(float, numbers)
        annotations.append(
            {
                "id": len(annotations) + 1,
                "image_id": image,
                "category_id": category,
                "bbox": [x, y, width, height],
                "segmentation": [[x, y, x + width, y, x, y + height]],
            }
        )
    return CocoRecords.from_dicts(
        location.file,
        images=[{"id": name, "file_name": f"{name}.png"} for name in ("a", "b")],
        annotations=annotations,
        categories=[{"id": "sail", "name": "sail"}],
    )


@pytest.fixture
def listed_reader(monkeypatch):
    monkeypatch.setattr(readers, "READERS", (*readers.READERS, read_triangles))


@pytest.mark.usefixtures("listed_reader")
def test_a_listed_readers_records_get_the_usual_repairs(tmp_path):
    for name in ("a", "b"):
        Image.new("RGB", (60, 40)).save(tmp_path / f"{name}.png")
    file = tmp_path / "boats.csv"
    file.write_text("b,sail,50,5,12,20\na,sail,10,4,24,26\na,hull,1,1,9,9\n")

    (dataset,) = open_datasets((str(file),))

    annotations = dataset.annotations
    assert annotations.sizes.tolist() == [[40, 60], [40, 60]]
    assert annotations.boxes.tolist() == [[10, 4, 24, 26], [50, 5, 12, 20]]  # sorted by image
    assert annotations.masks.to_coco(0, (40, 60)) == [[10, 4, 34, 4, 10, 30]]
    assert np.isnan(annotations.areas).all()
    assert annotations.problems == {
        "an annotation's category is not listed; it is dropped": [3],
        "an image has no width and height; its file's are used": ["a", "b"],
        "an annotation has no area; its mask's or box's is used": ["1", "2"],
        "a box reaches past its image, and is clipped for training": ["1"],
    }


@pytest.mark.usefixtures("listed_reader")
def test_a_file_that_no_listed_reader_takes_is_read_as_coco(shapes):
    (dataset,) = open_datasets((str(shapes),))
    assert dataset.annotations.names == ["disc", "square", "triangle"]


def test_packing_leaves_a_readers_dicts_unchanged():
    annotations = [{"segmentation": [[0, 0, 4, 0, 0, 4]]}]
    before = copy.deepcopy(annotations)
    CocoRecords.from_dicts(Path("a.csv"), images=[], annotations=annotations, categories=[])
    assert annotations == before
