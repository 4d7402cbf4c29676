import shutil
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import pipeline, read, shared, write
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from pycocotools import mask as coco_mask

from detbench.data import rle
from detbench.data.annotations.segmentations import Segmentations
from detbench.data.augmentation import place
from detbench.data.catalog import CATALOG, Location
from detbench.data.dataset import open_datasets
from detbench.data.images.resize import resized_size
from detbench.data.loader.prefetch import prefetch
from detbench.data.readers import read_annotations
from detbench.data.sampler import GlobalBatchSampler, Placement
from detbench.data.training_set import Example
from detbench.errors import InputError
from detbench.ops.geometry import GEOMETRIES
from detbench.ops.masks import crop_masks

MASKS = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=40))


def encode(mask):
    packed = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": packed["size"], "counts": packed["counts"].decode()}


@given(MASKS)
def test_runs_are_read_as_pycocotools_writes_them(mask):
    runs, size = rle.parse_runs(encode(mask))
    assert np.array_equal(rle.sample(runs, size[0], np.arange(size[0]), np.arange(size[1])), mask)
    x, y, w, h = coco_mask.toBbox(encode(mask))
    assert rle.extent(runs, size[0]).tolist() == [x, y, x + w, y + h]


def test_mask_targets_agree_with_rasterising_the_polygons():
    file = shared("data", "coco_mini", "instances.json")
    data, random, agreement = read_annotations(Location.of(file)), np.random.default_rng(0), []
    for index in np.flatnonzero(~data.crowd & (data.boxes[:, 2:].min(1) > 4)):
        size, (x, y, w, h) = data.size(data.image_of_object[index]), data.boxes[index]
        crop = np.array([x, y, x + w, y + h]) + random.uniform(-0.15, 0.15, 4) * [w, h, w, h]
        bitmap, window = (torch.from_numpy(x)[None] for x in data.masks.bitmap(index, 112))
        ours = crop_masks(bitmap, window, torch.tensor([0]), torch.from_numpy(crop)[None], 28)[0]
        polygons = [
            ((np.reshape(p, (-1, 2)) - crop[:2]) * 28 / (crop[2:] - crop[:2])).ravel().tolist()
            for p in data.masks.to_coco(index, size)
        ]
        theirs = coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, 28, 28)))
        agreement.append((ours.numpy() == theirs).mean())
    assert len(agreement) > 1000
    assert np.mean(agreement) >= 0.99


@pytest.fixture
def ell(tmp_path):
    """An image of a white L, annotated as a polygon, in both RLE forms, and as a crowd."""
    mask = np.zeros((40, 60), bool)
    mask[4:30, 10:18] = mask[22:30, 10:34] = True
    Image.fromarray(mask.astype(np.uint8) * 255).save(tmp_path / "l.png")
    edges = np.flatnonzero(np.diff(mask.T.ravel())) + 1
    plain = {"size": [40, 60], "counts": np.diff(edges, prepend=0, append=mask.size).tolist()}
    forms = [[[10, 4, 18, 4, 18, 22, 34, 22, 34, 30, 10, 30]], encode(mask), plain, plain]
    objects = [
        {
            "id": i,
            "image_id": 7,
            "category_id": 3,
            "bbox": [10, 4, 24, 26],
            "segmentation": x,
            "iscrowd": int(i == 3),
        }
        for i, x in enumerate(forms)
    ]
    images = [{"id": 7, "file_name": "l.png", "height": 40, "width": 60}]
    return write(
        tmp_path / "l.json",
        {"images": images, "annotations": objects, "categories": [{"id": 3, "name": "L"}]},
    )


@pytest.mark.parametrize("flip_x", [0, 1])
@pytest.mark.parametrize("flip_y", [0, 1])
def test_boxes_and_every_mask_form_follow_the_pixels(ell, flip_x, flip_y):
    settings = {
        "INPUT.HORIZONTAL_FLIP_PROB_TRAIN": flip_x,
        "INPUT.VERTICAL_FLIP_PROB_TRAIN": flip_y,
    }
    sampler, make = pipeline(
        ell, settings | {"INPUT.MIN_SIZE_TRAIN": 80, "MODEL.GEOMETRY": "aligned"}
    )
    batch = make(next(sampler.plans()))
    white = batch.images[0, :, :, 0] > 127
    rows, columns = white.nonzero().T

    assert batch.valid[0].tolist() == [True] * 3  # The crowd is no target.
    assert (rows.min() > 12, columns.min() > 30) == (flip_y, flip_x)
    for box in batch.boxes[0]:
        assert box.tolist() == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    whole = torch.tensor([[0.0, 0, 96, 96]] * 3) + torch.tensor([8, 0, 8, 0])
    masks = crop_masks(batch.masks[0], batch.mask_windows[0], torch.arange(3), whole, 96)
    assert ((masks != white[:, 8:104]).sum((1, 2)) <= 6).all()  # Resizing rounds its six corners.


@given(
    st.tuples(st.integers(0, 30), st.integers(0, 30), st.integers(4, 30), st.integers(4, 30)),
    st.tuples(st.integers(40, 150), st.integers(40, 150)),
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from(sorted(GEOMETRIES)),
    st.booleans(),
)
def test_masks_stay_on_their_boxes_and_pixels(xywh, size, flips, geometry, polygon):
    (x, y, w, h), pixels, masks = xywh, np.zeros((60, 70, 3), np.uint8), Segmentations()
    pixels[y : y + h, x : x + w] = 255
    pixels[y : y + h // 2, x : x + w // 2] = 0  # A notch shows which way round it is.
    a, b = x + w // 2, y + h // 2
    outline = [[a, y, x + w, y, x + w, y + h, x, y + h, x, b, a, b]]
    packed = masks.pack({"segmentation": outline if polygon else encode(pixels[..., 0] > 0)})
    masks, _ = masks.finish([packed["segmentation"]])
    bitmap, window = masks.bitmap(0, 112)
    box = np.array([[x, y, x + w, y + h]], np.float32)
    points = np.float32([[[x, y + h / 2, 2], [x + w, y + h / 2, 2]]])  # left and right
    example = Example(
        pixels, box, np.array([1]), bitmap[None], window[None], points, np.zeros((1, 0))
    )

    shown = place(example, Placement(0, size, *flips), GEOMETRIES[geometry], [1, 0])

    zoom = max(size[0] / 60, size[1] / 70, 1)  # Legacy boxes end one old pixel short.
    assert np.abs(shown.boxes - shown.mask_windows).max() <= 1e-3 + zoom * (geometry == "legacy")
    x1, _, x2, _ = shown.mask_windows[0] - (flips[0] and geometry == "legacy")
    assert shown.keypoints[0, :, 0] == pytest.approx([x1, x2][:: -1 if flips[1] else 1], abs=1e-3)
    parts = torch.tensor(shown.masks.copy()), torch.tensor(shown.mask_windows), torch.tensor([0])
    mask = crop_masks(*parts, torch.tensor([[0.0, 0, 150, 150]]), 150)[0, : size[0], : size[1]]
    assert mask[torch.tensor(shown.pixels[..., 0] > 225)].all()
    assert not mask[torch.tensor(shown.pixels[..., 0] < 30)].any()


def test_colour_jitter_changes_only_pixels_and_repeats(shapes):
    jitter = {f"INPUT.{name}": 0.3 for name in ("BRIGHTNESS", "CONTRAST", "SATURATION", "HUE")}
    plain, first, again = (
        make(next(sampler.plans()))
        for sampler, make in (pipeline(shapes, x) for x in ({}, jitter, jitter))
    )
    assert torch.equal(first.images, again.images)
    assert 2 < (first.images.float() - plain.images).abs().mean() < 60
    assert torch.equal(first.boxes, plain.boxes)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((480, 640), (800, 1066)),
        ((640, 427), (1199, 800)),
        ((300, 900), (444, 1332)),
        ((1, 5000), (1, 1333)),
    ],
)
def test_resizing_rule(size, expected):
    assert resized_size(size, 800, 1333) == expected


def sampler(**changes):
    sizes = np.random.default_rng(0).integers(300, 640, (50, 2))
    return replace(
        GlobalBatchSampler(sizes, np.arange(50) % 7, 4, 0, (640, 800), 1333, 0.5, 0, True, 32),
        **changes,
    )


def test_every_image_comes_equally_often_in_batches_of_one_aspect():
    plans = list(islice(sampler().plans(), 125))
    assert all(len({view.size[0] < view.size[1] for view in plan.samples}) == 1 for plan in plans)
    seen = Counter(view.sources[0].image for plan in plans for view in plan.samples)
    assert len(seen) == 50
    assert set(seen.values()) <= {9, 10, 11}
    views = [view for plan in plans for view in plan.samples]
    assert {640, 800} <= {min(view.size) for view in views}
    assert 0.4 < np.mean([view.sources[0].flip_x for view in views]) < 0.6


def test_each_epoch_and_seed_shuffles_anew():
    def order(seed):
        plans = sampler(group_by_aspect=False, batch_size=50, seed=seed).plans()
        return [tuple(view.sources[0].image for view in plan.samples) for plan in islice(plans, 2)]

    epochs = order(0) + order(1)
    assert len(set(epochs)) == 4
    assert all(sorted(epoch) == list(range(50)) for epoch in epochs)


def test_planning_can_start_at_any_step():
    assert list(islice(sampler().plans(17), 5)) == list(islice(sampler().plans(), 17, 22))


@pytest.mark.parametrize("most", [1, 2, 4])
def test_canvases_are_few_and_hold_every_batch(most):
    plans = list(islice(sampler().with_canvases(most).plans(), 1000))
    assert len({plan.canvas for plan in plans}) == most
    assert all(
        np.less_equal(view.size, plan.canvas).all() for plan in plans for view in plan.samples
    )


def test_the_share_of_padding_is_that_of_the_batches_pixels(shapes):
    plan, make = pipeline(shapes, {"INPUT.MIN_SIZE_TRAIN": (40, 64), "DATALOADER.CANVASES": 2})
    batches = [make(x) for x in islice(plan.plans(), 200)]
    blank = sum((x.images.amax(-1) == 0).sum() for x in batches) / sum(
        x.images[..., 0].numel() for x in batches
    )
    assert 0.1 < plan.padding_share() == pytest.approx(blank.item(), abs=1e-3)


@pytest.mark.parametrize("point", [40.3, 40.3001])
def test_polygons_come_back_exactly_however_they_are_packed(point, shapes, tmp_path):
    data = read(shapes)
    data["annotations"][-1]["segmentation"][0][0] = point
    found = read_annotations(Location.of(write(tmp_path / "a.json", data))).masks
    assert [found.to_coco(i, (64, 96)) for i in range(len(data["annotations"]))] == [
        x["segmentation"] for x in data["annotations"]
    ]


def test_workers_do_not_change_batches(shapes):
    plan, make = pipeline(shapes, {"INPUT.BRIGHTNESS": 0.3, "INPUT.MIN_SIZE_TRAIN": (48, 64)})
    # So many that each slot is reused, for larger and smaller batches, while all are held.
    alone, shared_out = (
        list(prefetch(make, islice(plan.plans(), 30), workers=n, pin=False)) for n in (0, 2)
    )
    torch.testing.assert_close(alone, shared_out, atol=0, rtol=0)


def test_an_image_that_breaks_later_is_named_without_a_traceback(ell):
    plan, make = pipeline(ell)
    (ell.parent / "l.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"^\S+l\.png cannot be decoded"):
        next(prefetch(make, plan.plans(), workers=1, pin=False))


def test_catalog_is_the_original_one():
    theirs = read(shared("reference", "catalog.json"))["datasets"]
    expected = {
        k: (x["ann_file"], x["img_dir"]) for k, x in theirs.items() if x["loader"] == "coco"
    }
    assert expected.items() <= CATALOG.items()


def test_every_way_to_name_a_data_set(shapes, tmp_path):
    file, images = (tmp_path / "datasets" / part for part in CATALOG["coco_2017_val"])
    shutil.copytree(shapes.with_suffix(""), images)
    file.parent.mkdir()
    shutil.copy(shapes, file)
    datasets = open_datasets(("coco_2017_val", f"{file}::{images}", str(shapes), str(shapes)))
    assert [x.path(0).parent for x in datasets] == [images, images, *[shapes.with_suffix("")] * 2]
    assert len({x.name for x in datasets}) == 4  # Each needs its own results folder.
