"""Each tool's own kinds of shape. The expected masks come from formulas, or from OpenCV."""

import base64
import io
import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from pycocotools import mask as coco_mask
from support import exports
from support.exports import (
    HEIGHT,
    WIDTH,
    bitmap,
    cvat_file,
    cvat_image,
    iou,
    labelme_file,
    notes,
    objects_of,
    opened,
    save,
    save_image,
    studio_result,
    studio_task,
    voc_file,
    voc_object,
)

from detbench.data import rle

YS, XS = np.mgrid[:HEIGHT, :WIDTH] + 0.5
TURN = math.radians(30)
TURNED_CORNERS = cv2.boxPoints(((64, 48), (70, 30), 30)).astype(float)
TURNED_BOX = bitmap(TURNED_CORNERS)
LEFT = [[5, 5], [40, 5], [20, 50]]
RIGHT = [[70, 20], [120, 20], [90, 80]]


def ellipse(x_radius, y_radius, angle=0.0):
    along = (XS - 64) * math.cos(angle) + (YS - 48) * math.sin(angle)
    across = (YS - 48) * math.cos(angle) - (XS - 64) * math.sin(angle)
    return (along / x_radius) ** 2 + (across / y_radius) ** 2 <= 1


@pytest.fixture
def read(tmp_path):
    """Save one label file beside a.png, and return its objects and the notes on them."""

    def run(name, content):
        save_image(tmp_path / "a.png")
        save(tmp_path / name, content)
        dataset = opened(tmp_path)
        return objects_of(dataset, 0), notes(dataset)

    return run


def assert_masks(objects, *expected):
    assert len(objects) == len(expected)
    for obj, mask in zip(objects, expected, strict=True):
        assert iou(obj.mask, mask) >= 0.98


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2)), st.integers(-7, 7), st.integers(-7, 7))
def test_a_patch_anywhere_gives_pycocotools_rle(patch, left, top):
    canvas = np.zeros((40, 40), np.uint8)
    canvas[10 + top :, 10 + left :][: len(patch), : patch.shape[1]] = patch
    expected = coco_mask.encode(np.asfortranarray(canvas[10:14, 10:15]))["counts"].decode()
    assert rle.compress(rle.runs_of_patch(patch, left, top, (4, 5)), (4, 5))["counts"] == expected


def labelme_shape(kind, points, label="x", **more):
    return {"label": label, "shape_type": kind, "points": points, **more}


def test_labelme_circles_masks_and_groups(read):
    patch = io.BytesIO()
    Image.fromarray(np.tri(20, 30, dtype=np.uint8)).save(patch, "PNG")
    painted = np.zeros((HEIGHT, WIDTH), bool)
    painted[7:27, 90:120] = np.tri(20, 30)
    shapes = [
        labelme_shape("circle", [[64, 48], [82, 72]]),
        labelme_shape(
            "mask", [[90, 7], [119, 26]], mask=base64.b64encode(patch.getvalue()).decode()
        ),
        labelme_shape("polygon", LEFT, group_id=0),
        labelme_shape("polygon", RIGHT, "y", group_id=0),
        labelme_shape("rectangle", [[60, 90], [50, 70]], group_id=0),
    ]
    objects, _ = read("a.json", labelme_file("a.png", shapes))
    joined = bitmap(LEFT)
    joined[70:90, 50:60] = True
    assert_masks(objects, ellipse(30, 30), painted, joined, bitmap(RIGHT))
    assert objects[2].corners == [5, 5, 60, 90]


def test_labelme_names_what_it_cannot_use(read):
    shapes = [
        labelme_shape("rectangle", [[60, 90], [50, 70]]),
        labelme_shape("rectangle", [[1, 2], [9, 2], [9, 8], [1, 8]], group_id=4),
        labelme_shape("linestrip", [*LEFT, [6, 8]]),
        labelme_shape("linestrip", [[0, 0], [20, 5], [40, 0], [60, 5]]),
        labelme_shape("point", [[3, 3]]),
        labelme_shape("point", [[4, 4]]),
        labelme_shape("polygon", RIGHT, "__ignore__"),
        labelme_shape("polygon", [[1, 1], [2, 2]]),
    ]
    objects, text = read("a.json", labelme_file("a.png", shapes))
    assert [obj.corners for obj in objects] == [[50, 70, 60, 90], [1, 2, 9, 8], [5, 5, 40, 50]]
    assert [obj.mask is None for obj in objects] == [True, True, False]
    assert "'point' is no box or mask; it is left out (2x; a.png)" in text
    for words in ("'open line'", "'__ignore__'", "a polygon has missing", "read as a polygon"):
        assert words in text


def test_an_image_that_is_only_inside_its_labelme_file_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    photo = save_image(tmp_path / "gone.png")
    data = base64.b64encode(photo.read_bytes()).decode()
    content = labelme_file("a.png", [labelme_shape(None, LEFT)], imageData=data)
    dataset = opened(save(tmp_path / "labels" / "a.json", content))
    assert np.array_equal(dataset.read(0), Image.open(photo))
    assert [file.name for file in (tmp_path / "labels").iterdir()] == ["a.json"]


def test_cvat_turned_boxes_ellipses_and_groups(read):
    shapes = (
        '<box label="x" xtl="29" ytl="33" xbr="99" ybr="63" rotation="30"/>'
        '<ellipse label="x" cx="64" cy="48" rx="45" ry="20" rotation="30"/>'
        + exports.cvat_polygon("x", LEFT, more='group_id="2"')
        + exports.cvat_mask("x", RIGHT, more='group_id="2"')
        + '<tag label="day"/><points label="x" points="1,2"/>'
    )
    objects, text = read("x.xml", cvat_file(cvat_image("a.png", shapes)))
    assert_masks(objects, TURNED_BOX, ellipse(45, 20, TURN), bitmap(LEFT) | bitmap(RIGHT))
    assert "'tag'" in text and "'points'" in text


def test_cvat_tracks_give_an_image_for_each_frame(tmp_path):
    for frame in (0, 1):
        save_image(tmp_path / "images" / f"frame_00000{frame}.PNG")
    boxes = [
        f'<box frame="{x}" outside="{int(x == 2)}" xtl="{x + 1}" ytl="2" xbr="30" ybr="40"/>'
        for x in range(3)
    ]
    save(tmp_path / "annotations.xml", cvat_file(f'<track label="car">{"".join(boxes)}</track>'))
    data = opened(tmp_path).annotations
    assert data.file_names == ["images/frame_000000.PNG", "images/frame_000001.PNG"]
    assert data.boxes.tolist() == [[1, 2, 29, 38], [2, 2, 28, 38]]


def test_label_studio_turns_a_box_about_its_corner_and_an_ellipse_about_its_centre(read):
    x, y = TURNED_CORNERS[TURNED_CORNERS[:, 1].argmin()] / (WIDTH, HEIGHT) * 100
    box = {"x": x, "y": y, "width": 7000 / WIDTH, "height": 3000 / HEIGHT, "rotation": 30}
    oval = {"x": 50, "y": 50, "radiusX": 4500 / WIDTH, "radiusY": 2000 / HEIGHT, "rotation": 30}
    results = [
        studio_result("rectangle", box, id="k"),
        studio_result("labels", box | {"labels": ["plank"]}, id="k"),
        studio_result("ellipselabels", oval | {"ellipselabels": ["egg"]}, id="m"),
        studio_result("keypointlabels", {"x": 1, "y": 1, "width": 0.3}, id="n"),
    ]
    objects, text = read("x.json", [studio_task("a.png", results)])
    assert_masks(objects, TURNED_BOX, ellipse(45, 20, TURN))
    assert [obj.label for obj in objects] == ["plank", "egg"]
    assert "'keypointlabels'" in text


def test_label_studio_uses_one_annotation_and_leaves_out_unlabelled_tasks(read):
    task = studio_task("a.png", [exports.studio_polygon("new", LEFT)])
    truth = {"result": [exports.studio_polygon("true", RIGHT)], "ground_truth": True}
    task["annotations"] = [truth, *task["annotations"], {"result": [], "was_cancelled": True}]
    objects, text = read("x.json", [task, {"data": {"image": "later.png"}, "annotations": []}])
    assert [obj.label for obj in objects] == ["true"]
    assert "several annotations" in text and "no annotation; its image is left out" in text


def test_via_shapes_and_the_attribute_that_is_the_class(read):
    shapes = [
        {"name": "ellipse", "cx": 64, "cy": 48, "rx": 45, "ry": 20, "theta": TURN},
        {"name": "circle", "cx": 64, "cy": 48, "r": 30},
        {"name": "rect", "x": 3, "y": 4, "width": 10, "height": 20},
        {"name": "point", "cx": 1, "cy": 1},
    ]
    regions = [
        {
            "shape_attributes": shape,
            "region_attributes": {"age": str(age), "name": "not_defined", "pet": {"cat": True}},
        }
        for age, shape in enumerate(shapes)
    ]
    project = {"_via_img_metadata": {"a": {"filename": "a.png", "regions": regions}}}
    objects, text = read("x.json", project)
    assert_masks(objects[:2], ellipse(45, 20, TURN), ellipse(30, 30))
    assert objects[2] == ("cat", [3, 4, 13, 24], None)
    assert "'pet'; others are ignored (1x; age)" in text and "'point'" in text


def test_via_3(read):
    project = {
        "project": {},
        "attribute": {"1": {"aname": "class", "options": {"0": "cat", "1": "dog"}}},
        "file": {"5": {"fname": "a.png"}},
        "view": {"9": {"fid_list": [5]}},
        "metadata": {
            "a": {"vid": "9", "z": [], "xy": [7, *np.ravel(LEFT).tolist()], "av": {"1": "1"}},
            "b": {"vid": "9", "z": [], "xy": [2, 3, 4, 10, 20], "av": {"1": "0"}},
        },
    }
    objects, _ = read("x.json", project)
    assert [obj[:2] for obj in objects] == [("dog", [5, 5, 40, 50]), ("cat", [3, 4, 13, 24])]


def test_voc_boxes_parts_polygons_and_turned_boxes(tmp_path, read):
    turned = f"<cx>64</cx><cy>48</cy><w>70</w><h>30</h><angle>{TURN}</angle>"
    outline = "".join(f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>" for n, (x, y) in enumerate(LEFT, 1))
    head = voc_object("head", 2, 2, 4, 4).replace("object>", "part>")
    content = voc_file(
        "renamed.jpg",
        voc_object("x", 1, 0, 10, 20.5, f"<difficult>1</difficult>{head}")
        + f"<object><name>x</name><robndbox>{turned}</robndbox></object>"
        + voc_object("x", 6, 6, 40, 50, f"<difficult/><polygon>{outline}</polygon>"),
        size=(0, 0),
    )
    objects, text = read("a.xml", content)
    assert objects[0] == ("x", [0, 0, 10, 20.5], None)
    assert_masks(objects[1:], TURNED_BOX, bitmap(LEFT))
    assert opened(tmp_path).annotations.crowd.tolist() == [True, False, False]
    assert "'part'" in text and "difficult" in text


def test_yolo_rows_of_every_kind(tmp_path, read):
    save(tmp_path / "data.yaml", "names:\n  0: no\n  1: 007\n")
    rows = (
        "0 0.5 0.5 0.25 0.5 0.93\n"  # with a score
        "1.0e0\t0.5 0.5 0.25 0.5 0.4 0.4 2 0.6 0.6 0\n"  # with keypoints
        "\n7 0 0 0.5 0 0.5 0.5\n"
        "0 64 48 32 48\n"
        "0 0,5 0,5 0,25 0,5\n"
    )
    objects, text = read("a.txt", rows)
    assert [obj[:2] for obj in objects] == [
        ("no", [48, 24, 80, 72]),
        ("007", [48, 24, 80, 72]),
        ("7", [0, 0, 64, 48]),
    ]
    for words in ("keypoints", "called by its number", "not fractions", "decimal points"):
        assert words in text


def test_yolo_fractions_are_of_the_image_as_it_is_shown(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (80, 40)).save(tmp_path / "a.jpg", exif=exif)
    save(tmp_path / "a.txt", "0 0.5 0.5 0.5 0.5")
    assert opened(tmp_path).annotations.boxes.tolist() == [[10, 20, 20, 40]]


def test_labels_follow_an_image_that_was_resized(read):
    doubled = (np.multiply(RIGHT, 2), (2 * HEIGHT, 2 * WIDTH))
    shapes = exports.cvat_polygon("x", *doubled) + exports.cvat_mask("x", *doubled)
    objects, text = read("x.xml", cvat_file(cvat_image("a.png", shapes, doubled[1])))
    assert objects[0].corners == [70, 20, 120, 80]
    assert iou(objects[1].mask, bitmap(*doubled)[1::2, 1::2]) == 1
    assert "resized after it was labelled" in text


def test_a_stated_size_that_the_labels_contradict_is_not_trusted(read):
    objects, text = read("a.xml", voc_file("a.png", voc_object("x", 1, 1, 120, 90), (48, 64)))
    assert objects[0].corners == [0, 0, 120, 90]
    assert "too small for the labels" in text
