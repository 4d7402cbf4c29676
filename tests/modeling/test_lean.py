"""The lean parts: what they compute, and how they combine with the others."""

import math

import numpy as np
import pytest
import torch
from support.families import KEYPOINTS, LEAN, LEAN_VIT
from support.helpers import ROOT, first_batch, logged, random_boxes, read, saved, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import box_iou, generalized_box_iou

from detbench import Predictor
from detbench.modeling.backbone.timm import body as timm_body
from detbench.modeling.postprocessor import ranked_again
from detbench.modeling.roi_heads.lean_heads import shaken_boxes
from detbench.modeling.roi_heads.lean_mask import _cropped, _extents
from detbench.ops.boxes import generalised_iou, paired_iou
from detbench.ops.modes import FAST, PLAIN
from detbench.structures import Detections


def without(*prefixes):
    return {name: value for name, value in LEAN.items() if not name.startswith(prefixes)}


def test_paired_overlaps_equal_torchvisions():
    a, b = random_boxes(50), random_boxes(50)
    torch.testing.assert_close(paired_iou(a, b), box_iou(a, b).diag())
    torch.testing.assert_close(generalised_iou(a, b), generalized_box_iou(a, b).diag())


def matches_by_loops(objects, points, strides, boxes, logits):
    """Match by comparing each object with every cell. Return (object, cell) pairs."""
    owners = {}
    for slot, box in enumerate(objects):
        centre, size = (box[:2] + box[2:]) / 2, box[2:] - box[:2]
        ious, costs = box_iou(box[None], boxes)[0], {}
        for cell, (point, stride) in enumerate(zip(points, strides, strict=True)):
            if ((point // stride) - (centre // stride)).abs().max() <= 2:
                outside = (2 * (point - centre).abs() > size.clamp(min=stride)).any()
                cost = -3 * math.log(ious[cell] + 1e-7) - 0.5 * math.log(logits[cell].sigmoid())
                costs[cell] = cost + 10 ** (math.dist(point, centre) / stride - 3) + 100 * outside
        quota = max(3, int(sum(sorted(ious[list(costs)].tolist())[-13:])))
        for rank, cell in enumerate(sorted(costs, key=costs.get)[:quota]):
            if rank == 0 or costs[cell] < 100:
                owners[cell] = min(owners.get(cell, (math.inf, 0)), (costs[cell], slot))
    return {(slot, cell) for cell, (_, slot) in owners.items()}


def test_the_proposer_matches_as_plain_loops_do(shapes):
    model, batch = tiny_model(LEAN), first_batch(shapes)
    objects = random_boxes(2, 12, within=64.0)
    batch = batch._replace(boxes=objects, valid=torch.arange(12) < torch.tensor([[12], [5]]))
    pyramid = model.features(batch.images, batch.sizes)
    cells = model.rpn._predict(pyramid, batch.sizes)
    cells = cells._replace(
        boxes=cells.boxes.detach() + torch.randn_like(cells.boxes), logits=torch.randn(2, 126)
    )
    index, is_match = model.rpn._match(pyramid, cells, batch)

    strides = [8] * 96 + [16] * 24 + [32] * 6
    for image, count in enumerate((12, 5)):
        found = {(g, int(index[image, g, k])) for g, k in is_match[image].nonzero().tolist()}
        own = cells.boxes[image], cells.logits[image]
        assert found == matches_by_loops(objects[image, :count], cells.points, strides, *own)
        assert len(found) >= count


class CountElements(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.total += result.numel()
        return result


def test_the_work_for_further_objects_does_not_grow_with_the_pixels(shapes):
    model, batch = tiny_model(LEAN), first_batch(shapes)

    def work(side, count):
        crowded = batch._replace(
            images=torch.zeros(2, side, side, 3, dtype=torch.uint8),
            sizes=torch.full((2, 2), side),
            **{
                name: getattr(batch, name)[:, :1].repeat_interleave(count, 1)
                for name in ("boxes", "labels", "valid", "masks", "mask_windows")
            },
        )
        with CountElements() as counter:
            model(crowded, FAST)
        return counter.total

    assert work(512, 100) - work(512, 10) == work(256, 100) - work(256, 10) > 0


def test_shaken_boxes_take_turns_and_spread_from_exact_to_poor(shapes):
    boxes = torch.tensor([[0.0, 0, 10, 10], [50, 50, 90, 70], [20, 0, 30, 40], [0, 0, 0, 0]])
    batch = first_batch(shapes)._replace(
        boxes=boxes.expand(2, 4, 4), valid=(torch.arange(4) < 3).expand(2, 4)
    )
    shaken = shaken_boxes(batch, 300)
    iou, slot = box_iou(shaken[0], boxes[:3]).max(1)
    assert slot.bincount().tolist() == [100] * 3
    assert iou.min() < 0.55 and iou.max() > 0.95
    assert not torch.equal(shaken[0], shaken[1])


def test_a_masks_extent_and_its_crop_follow_its_cells():
    masks = torch.zeros(2, 28, 28)
    masks[0, 2:25, 4:27] = 1
    masks[0, 25, 4:27] = 0.5
    windows = torch.tensor([[10.0, 20, 66, 48]] * 2)
    extents = _extents(masks, windows)
    assert extents[0].tolist() == pytest.approx([18, 22, 64, 45.5])
    assert (extents[1, 2:] > extents[1, :2]).all()  # A blank mask still has a box.

    ramp = torch.arange(28.0).expand(1, 28, 28)
    right_half = torch.tensor([[38.0, 20, 66, 48]])
    expected = np.interp(np.arange(28) / 2 + 13.75, np.arange(28), np.arange(28))
    np.testing.assert_allclose(_cropped(ramp, windows[:1], right_half)[0, 3], expected, atol=1e-4)


def test_lowered_scores_are_filtered_and_sorted_within_each_image():
    scores = torch.tensor([0.3, 0.6, 0.1, 0.2, 0.9, 0.5])
    rows = torch.arange(6)
    found = ranked_again(Detections(rows // 3, torch.zeros(6, 4), scores, rows, {}), 0.2)
    assert found.labels.tolist() == [1, 0, 4, 5]


def test_no_box_passes_a_half_in_two_classes(shapes):
    model, batch = tiny_model(LEAN_VIT).eval().requires_grad_(False), first_batch(shapes)
    model.rpn.head.cls_logits.bias.fill_(20)
    for stage in model.roi_heads.stages:
        stage.predictor.iou_pred.bias.fill_(20)
        stage.predictor.cls_score.weight.zero_()
        stage.predictor.cls_score.bias.copy_(torch.tensor([0.0, 0.6, 0.4, 0.0]).log())
    found = model.candidates(model.features(batch.images, batch.sizes), batch.sizes, 0.05, PLAIN)
    assert found.scores[:2].tolist() == pytest.approx([0.6, 0.4], abs=1e-4)


def test_plain_attention_gives_what_the_fused_kernel_does(monkeypatch):
    body, x = tiny_model(LEAN_VIT).backbone.body, torch.randn(1, 3, 64, 96)
    fused = body(x)
    monkeypatch.setattr(timm_body, "runs_in_avx512_bf16", lambda x: True)
    with torch.no_grad():
        plain = body(x)
    torch.testing.assert_close(plain, fused, atol=1e-4, rtol=1e-4)
    assert not torch.equal(plain[-1], fused[-1])
    assert torch.equal(body(x)[-1], fused[-1])


@pytest.mark.slow
def test_it_learns_and_a_threshold_only_filters(train, shapes, folder):
    settings = {"SOLVER.MAX_ITER": 150, "SOLVER.BASE_LR": 0.004, "SOLVER.LOG_PERIOD": 50}
    wider = {"MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 32, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 48}
    train(LEAN_VIT | settings | wider, test=True)
    metrics = read(folder / "inference/shapes/metrics.json")
    assert metrics["bbox"]["AP50"] > 0.5 and metrics["segm"]["AP50"] > 0.5

    image = shapes.with_suffix("") / "0001.jpg"
    (everything,) = Predictor(folder, threshold=0.05)(image)
    threshold = float(everything.scores[1:3].mean())
    (best,) = Predictor(folder, threshold=threshold)(image)
    np.testing.assert_allclose(best.boxes, everything.boxes[:2], atol=1e-3)
    assert (np.diff(everything.scores) <= 0).all()
    assert (everything.boxes >= 0).all() and (everything.boxes <= [96, 64, 96, 64]).all()


MIXES = {
    "boxes only": LEAN | {"MODEL.MASK_ON": False},
    "tiles": LEAN_VIT | {"INPUT.TILE_SIZE": 64},
    "several views": LEAN_VIT | {"TEST.BBOX_AUG.ENABLED": True, "TEST.BBOX_AUG.H_FLIP": True},
    "ConvNeXt": LEAN_VIT | {"MODEL.BACKBONE.CONV_BODY": "timm/test_convnext-FPN"},
    "a ViT that trains": LEAN_VIT | {"MODEL.BACKBONE.FREEZE_CONV_BODY_AT": 0},
    "keypoints": LEAN | KEYPOINTS | {"MODEL.ROI_KEYPOINT_HEAD.POOLER_SCALES": 0.125},
    "the usual mask head": without("MODEL.ROI_MASK_HEAD.HEAD"),
    "the usual box head": without("MODEL.ROI_BOX_HEAD.FEATURE"),
    "anchors": without("MODEL.RPN")
    | {"MODEL.RPN.ANCHOR_STRIDE": (8, 16, 32), "MODEL.RPN.ANCHOR_SIZES": (16, 32, 64)},
    "only the proposer": {"MODEL.RPN.RPN_HEAD": "AnchorFreeHead", "MODEL.FPN.NORM_FUNC": "GN"},
}


@pytest.mark.parametrize("mix", MIXES)
def test_the_parts_mix_with_the_others(mix, train, folder):
    train(MIXES[mix] | {"SOLVER.MAX_ITER": 2}, test=True)
    assert all(math.isfinite(line["loss"]) for line in logged(folder))
    assert read(folder / "inference/shapes/bbox.json")
    assert (folder / "inference/shapes/segm.json").exists() == (mix != "boxes only")


def test_an_image_without_objects_gives_every_parameter_a_finite_gradient(shapes):
    model, batch = tiny_model(LEAN), first_batch(shapes)
    empty = {name: torch.zeros_like(getattr(batch, name)) for name in ("boxes", "labels", "valid")}
    terms = model(batch._replace(**empty))
    sum(x.total for name, x in terms.items() if name.startswith("loss_")).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        (without("MODEL.FPN"), "Set it to 'lean'"),
        (without("MODEL.GEOMETRY"), "Set it to 'aligned'"),
        (LEAN | {"MODEL.BACKBONE.CONV_BODY": "R-18-C4"}, "ends in -FPN"),
        (LEAN | {"DATALOADER.SIZE_DIVISIBILITY": 16}, "Set it to 32"),
        (LEAN | {"MODEL.ROI_MASK_HEAD.HEAD": "LeanMask"}, "LeanMaskHead"),
    ],
)
def test_parts_that_do_not_fit_are_refused(settings, fix, train):
    assert fix in train(settings, status=2).err


@pytest.mark.parametrize(("first", "second"), [({}, LEAN), (LEAN, {})])
def test_a_detector_with_the_other_neck_is_refused(first, second, train, folder):
    train(first | {"SOLVER.MAX_ITER": 1})
    start = {"MODEL.WEIGHT": folder / "model_final.pth", "OUTPUT_DIR": folder.with_name("next")}
    assert "config.yml of its run as --config" in train(second | start, status=2).err


@pytest.mark.parametrize("base", [{}, LEAN], ids=["usual", "lean"])
def test_a_plug_in_can_be_the_mask_head(base, train, folder, shapes):
    plugin = {"PLUGINS": ROOT / "examples/mask_head.py", "MODEL.ROI_MASK_HEAD.HEAD": "TwoConvs"}
    train(base | plugin | {"MODEL.FPN.NORM_FUNC": "GN", "SOLVER.MAX_ITER": 2})
    assert "roi_heads.mask.hidden.weight" in saved(folder)["model"]
    assert 0.5 < logged(folder)[0]["loss_mask"] < 1
    (found,) = Predictor(folder, threshold=0.05)(shapes.with_suffix("") / "0001.jpg")
    assert len(found.masks) == len(found) > 0


@pytest.mark.parametrize(("steps", "chance"), [(2, 0), (3, 0.5)])
def test_only_a_long_run_adds_mirror_images(steps, chance, train, folder):
    train(LEAN | {"INPUT.FLIP_FROM_EPOCHS": 0.5, "SOLVER.MAX_ITER": steps})
    assert saved(folder)["config"]["INPUT"]["HORIZONTAL_FLIP_PROB_TRAIN"] == chance
