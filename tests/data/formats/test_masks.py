"""What the values of PNG masks stand for, and which image each mask belongs to."""

import cv2
import numpy as np
import pytest
from PIL import Image
from support.exports import HEIGHT, WIDTH, by_name, iou, opened, save, save_image, save_mask

from detbench.errors import InputError


def stripes(*values, dtype=np.uint8, gap=0):
    """Return a mask with a 20 px wide stripe of each value, from the left."""
    mask = np.zeros((HEIGHT, WIDTH, *np.shape(values[0])), dtype)
    for place, value in enumerate(values):
        mask[10:60, 20 * place : 20 * place + 20 - gap] = value
    return mask


@pytest.fixture
def labels_of(tmp_path):
    def run(*masks, folder="masks"):
        for number, mask in enumerate(masks):
            save_image(tmp_path / "images" / f"{number}.jpg")
            save_mask(tmp_path / folder / f"{number}_mask.png", mask)
        found = by_name(opened(f"{tmp_path / folder}::{tmp_path / 'images'}"))
        return [[obj.label for obj in objects] for objects in found.values()]

    return run


RED, BLUE = (255, 0, 0), (0, 0, 255)
ONE, TWO, THREE = (["object"] * count for count in (1, 2, 3))
CASES = {
    "binary, as 1 or 255": ([stripes(1, 0, 1), stripes(255, 255)], [TWO, ONE]),
    "one bit": ([stripes(1, 0, 1, dtype=bool)], [TWO]),
    "touching objects": ([stripes(1, 2, 3), stripes(1, 2), stripes(1)], [THREE, TWO, ONE]),
    "objects with rims": ([stripes(1, 255, 2), stripes(1, 255)], [TWO, ONE]),
    "objects in colours": ([stripes(RED, BLUE), stripes(RED)], [TWO, ONE]),
    "numbers of their own": (
        [stripes(*range(n, n + 3), dtype=np.uint16) for n in (300, 303, 306, 309)],
        [THREE] * 4,
    ),
    "classes with gaps": ([stripes(1, 2), stripes(2, 0, 2)], [["1", "2"], ["2", "2"]]),
    "classes in many pieces": ([stripes(1, 2, 1, 2), stripes(1, 0, 1)], [list("1122"), ["1", "1"]]),
    "classes that every image has": ([stripes(128, 255)] * 2, [["128", "255"]] * 2),
    "classes in colours": ([stripes(RED), stripes(BLUE)], [["#ff0000"], ["#0000ff"]]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_values_meaning_is_told_from_all_masks(labels_of, case):
    masks, expected = CASES[case]
    assert labels_of(*masks) == expected


def test_a_folders_name_or_a_list_of_classes_settles_the_meaning(labels_of, tmp_path):
    assert labels_of(stripes(1, 2, 1), stripes(2), folder="instances") == [TWO, ONE]
    save(tmp_path / "classes.txt", "cat\ndog\n")
    assert labels_of(stripes(1, 2), stripes(1)) == [["cat", "dog"], ["cat"]]


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, cat\n2, dog\n", (1, 2)),
        ("class_names.txt", "_background_\ncat\ndog\n", (1, 2)),
        ("labelmap.txt", "# label:rgb\ncat:0,0,255::\ndog:255,0,0::\n", (BLUE, RED)),
    ],
)
def test_tools_legends_name_the_classes(labels_of, tmp_path, name, text, values):
    save(tmp_path / name, text)
    assert labels_of(stripes(*values)) == [["cat", "dog"]]


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_soft_edges_are_no_objects(tmp_path, suffix):
    save_image(tmp_path / "images" / "a.jpg")
    sharp = stripes(255, 255, 0, 255)
    save_mask(tmp_path / "masks" / f"a{suffix}", cv2.GaussianBlur(sharp, (0, 0), 1))
    first, second = by_name(opened(tmp_path))["a.jpg"]
    assert iou(first.mask | second.mask, sharp > 0) > 0.98


def test_vocs_two_masks_give_objects_and_their_classes(tmp_path):
    save_image(tmp_path / "JPEGImages" / "a.jpg")
    save(tmp_path / "labelmap.txt", "background:0,0,0::\ncat:9,0,0::\ndog:0,9,0::\n")
    for folder, values in [("Object", (1, 2, 255, 3)), ("Class", (2, 2, 255, 1))]:
        mask = Image.fromarray(stripes(*values))
        mask.putpalette([0, 0, 0, 9, 0, 0, 0, 9, 0, *[7] * 759])
        (tmp_path / f"Segmentation{folder}").mkdir()
        mask.save(tmp_path / f"Segmentation{folder}" / "a.png")
    found = by_name(opened(tmp_path))["a.jpg"]
    assert [(obj.label, obj.corners[0]) for obj in found] == [("dog", 0), ("dog", 20), ("cat", 60)]


def test_an_image_may_have_a_mask_for_each_object(tmp_path):
    for name in ("p", "q"):
        save_image(tmp_path / name / "images" / f"{name}.png")
        save_mask(tmp_path / name / "masks" / "1.png", stripes(255, 0, 255))
        save_mask(tmp_path / name / "masks" / "2.png", stripes(0, 255))
    found = by_name(opened(tmp_path))
    assert [obj.corners for obj in found["q.png"]] == [[0, 10, 60, 60], [20, 10, 40, 60]]


def test_an_image_may_have_a_mask_in_each_classes_folder(tmp_path):
    save_image(tmp_path / "images" / "a.jpg")
    save_mask(tmp_path / "masks" / "cat" / "a.png", stripes(255, 0, 255))
    save_mask(tmp_path / "masks" / "dog" / "a.png", stripes(0, 255))
    assert [obj.label for obj in by_name(opened(tmp_path))["a.jpg"]] == ["cat", "cat", "dog"]


@pytest.mark.parametrize(
    ("folder", "message"), [("b", "If it is a photo, name the masks"), ("masks", "give them first")]
)
def test_photos_given_as_masks_are_refused(tmp_path, folder, message):
    save_image(tmp_path / "images" / "a.png", (200, 200))
    save_mask(tmp_path / folder / "a.png", stripes(255))
    with pytest.raises(InputError, match=message):
        opened(f"{tmp_path / 'images'}::{tmp_path / folder}")
