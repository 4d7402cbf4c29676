"""The same labels, written in each format, are read as the same objects."""

import codecs
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from support.exports import (
    SCENES,
    WITHOUT_CLASSES,
    WITHOUT_MASKS,
    WRITERS,
    bitmap,
    by_name,
    corners,
    iou,
    notes,
    opened,
    save_images,
)

from detbench.data.readers import JSON_READERS
from detbench.data.readers.common import shapes
from detbench.data.readers.common.labels import LabelledImage, Labels


@pytest.fixture(params=WRITERS)
def written(request, tmp_path):
    folder = tmp_path / "boats"
    save_images(folder / "images")
    return request.param, WRITERS[request.param](folder)


def assert_holds_the_scenes(dataset, name):
    found = by_name(dataset)
    assert found.keys() == {scene.name for scene in SCENES}
    for scene in SCENES:
        assert len(found[scene.name]) == len(scene.objects)
        for label, points in scene.objects:
            distances = [np.abs(np.subtract(x.corners, corners(points))) for x in found[scene.name]]
            nearest = int(np.argmin([distance.max() for distance in distances]))
            obj = found[scene.name][nearest]
            assert distances[nearest].max() <= 1
            assert obj.label == ("object" if name in WITHOUT_CLASSES else label)
            if name in WITHOUT_MASKS:
                assert obj.mask is None
            else:
                assert iou(obj.mask, bitmap(points)) >= 0.98


def test_each_format_gives_the_same_objects(written):
    name, spec = written
    dataset = opened(spec)
    assert_holds_the_scenes(dataset, name)
    assert notes(dataset) == ""


def test_the_exports_folder_is_enough(written, tmp_path):
    dataset = opened(tmp_path / "boats")
    assert_holds_the_scenes(dataset, written[0])
    assert dataset.name == "boats"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_and_zipped_on_a_mac_give_the_same(written, tmp_path, encoding):
    for file in list((tmp_path / "boats").rglob("*.*")):
        if file.suffix in (".txt", ".json", ".xml", ".yaml"):
            text = file.read_text("utf-8").replace("\n", "\r\n")
            file.write_bytes(
                codecs.encode(text.replace('"utf-8"', f'"{encoding[:6].strip("-")}"'), encoding)
            )
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\26\7")
    assert_holds_the_scenes(opened(written[1]), written[0])


def test_a_converted_file_suits_pycocotools_and_holds_the_same(written, tmp_path, cli):
    name, spec = written
    output = tmp_path / "elsewhere" / "all.json"
    assert "4 images, 6 annotations" in cli("convert", spec, "--output", output).out
    dataset = opened(output)
    assert_holds_the_scenes(dataset, name)
    assert notes(dataset) == ""
    coco = COCO(output)
    for record in coco.anns.values():
        assert (output.parent / coco.imgs[record["image_id"]]["file_name"]).is_file()
        area = (
            np.prod(record["bbox"][2:]) if name in WITHOUT_MASKS else coco.annToMask(record).sum()
        )
        assert record["area"] == pytest.approx(area, rel=0.02)


def test_a_new_reader_is_one_function_in_a_table(tmp_path, monkeypatch):
    def read_boats(document, path):
        if not (isinstance(document, dict) and "boats" in document):
            return None
        image = LabelledImage(path, names=[document["photo"]])
        for boat in document["boats"]:
            with image.reading("boat"):
                image.add(boat["kind"], shapes.polygon(boat["hull"]))
        return Labels([image])

    monkeypatch.setitem(JSON_READERS, "Boats", read_boats)
    save_images(tmp_path, SCENES[1:2])
    boats = [{"kind": "sail", "hull": [[100, 4], [140, 4], [100, 30]]}, {"kind": "raft"}]
    (tmp_path / "c.json").write_text(json.dumps({"photo": "c.jpg", "boats": boats}))
    dataset = opened(tmp_path)
    assert dataset.annotations.boxes.tolist() == [[100, 4, 40, 26]]
    assert dataset.annotations.problems == {
        "a boat has missing or impossible numbers; it is left out": ["c.jpg"],
        "a box reaches past its image, and is clipped for training": ["c#1"],
    }
