import numpy as np
import pytest
import torch
import torchvision
from helpers import first_batch, tiny_model
from test_ops import random_boxes
from torch import nn
from torchvision.models.detection._utils import Matcher as TheirMatcher

from detbench import build_model, load_config
from detbench.modeling.layers import Conv2d, layer_then_norm
from detbench.modeling.matcher import Matcher
from detbench.modeling.postprocessor import PostProcessor
from detbench.modeling.rpn.head import RPNHead
from detbench.modeling.sampler import Sampler, random_keys
from detbench.ops.geometry import GEOMETRIES
from detbench.ops.modes import FAST, PLAIN
from detbench.structures import Detections, Pyramid


@pytest.mark.parametrize("keep_best", [False, True])
def test_matcher_is_torchvisions_and_ignores_padding(keep_best):
    counts, objects, candidates = (70, 3, 0), random_boxes(3, 70), random_boxes(1, 500)
    valid = torch.arange(70) < torch.tensor(counts)[:, None]
    objects[~valid] = torch.nan

    slot, positive, negative = Matcher(0.5, 0.3, keep_best)(objects, valid, candidates, PLAIN)

    for image, count in enumerate(counts[:2]):
        theirs = TheirMatcher(0.5, 0.3, keep_best)(
            torchvision.ops.box_iou(objects[image, :count], candidates[0])
        )
        assert torch.equal(positive[image], theirs >= 0)
        assert torch.equal(negative[image], theirs == TheirMatcher.BELOW_LOW_THRESHOLD)
        assert torch.equal(slot[image][theirs >= 0], theirs[theirs >= 0])
    assert negative[2].all()


@pytest.mark.parametrize(
    ("positives", "negatives", "expected"),
    [(9, 50, (4, 12)), (2, 50, (2, 14)), (9, 3, (4, 3)), (0, 0, (0, 0))],
)
def test_sampler_fills_its_quota_with_positives_first(positives, negatives, expected):
    kind = torch.tensor([1] * positives + [0] * negatives + [-1] * (80 - positives - negatives))[
        torch.randperm(80)
    ]
    keys = random_keys(torch.tensor([5]), torch.arange(80)[None])

    index, positive, sampled = (
        x[0] for x in Sampler(16, 0.25)(keys, kind[None] == 1, kind[None] == 0)
    )

    assert kind[index[sampled]].tolist() == [1] * expected[0] + [0] * expected[1]
    assert positive.tolist() == [True] * expected[0] + [False] * (16 - expected[0])
    assert len(set(index[sampled].tolist())) == sum(expected)


def test_sampling_is_uniform_and_neighbours_are_independent():
    seeds = torch.from_numpy(np.random.default_rng(0).integers(2**62, size=20000))
    ids = torch.cat([torch.arange(32), torch.arange(1, 29) * 4096, -1 - torch.arange(4)])
    keys = random_keys(seeds, ids[None])
    chosen = (keys >= keys.topk(16).values[:, -1:]).double()
    assert (chosen.sum(1) == 16).all()
    together = chosen.T @ chosen / len(seeds)
    expected = torch.full((64, 64), 16 * 15 / (64 * 63)).fill_diagonal_(16 / 64)
    assert ((together - expected).abs() < 5 * (expected * (1 - expected) / len(seeds)).sqrt()).all()


def test_anchors_keep_their_identity_on_a_larger_canvas():
    generator = tiny_model().rpn.anchor_generator
    small, large = (
        generator([torch.empty(1, 1, h // s, w // s) for s in generator.strides])
        for h, w in [(64, 128), (128, 192)]
    )
    boxes = dict(zip(large.ids.tolist(), large.boxes.tolist(), strict=True))
    assert len(boxes) == len(large.ids)
    assert [boxes[x] for x in small.ids.tolist()] == small.boxes.tolist()


def test_rpn_head_at_sampled_anchors_equals_plain_convolutions():
    head = RPNHead(6, 3)
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    levels = [torch.randn(2, 6, h, w, requires_grad=True) for h, w in [(5, 7), (3, 4), (1, 2)]]
    dense = []
    for level in levels:
        hidden = head.conv(level).relu()
        logits, deltas = (x(hidden).permute(0, 2, 3, 1) for x in (head.cls_logits, head.bbox_pred))
        dense.append(torch.cat([logits.reshape(2, -1, 1), deltas.reshape(2, -1, 4)], 2))
        torch.testing.assert_close(head(level), dense[-1])
    index, probe = torch.stack([torch.randperm(147), torch.randperm(147)]), torch.randn(2, 147, 5)
    theirs = torch.stack([image[i] for image, i in zip(torch.cat(dense, 1), index, strict=True)])

    ours = head.at(Pyramid.of(levels), index)

    torch.testing.assert_close(ours, theirs)
    gradients = (
        torch.autograd.grad(x, [*levels, *head.parameters()], probe) for x in (ours, theirs)
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("depth", [18, 34, 50, 101, 152])
def test_bodies_have_torchvisions_shapes(depth):
    with torch.device("meta"):
        cfg = load_config(
            "e2e_faster_rcnn_R_50_FPN_1x.yaml", ["MODEL.BACKBONE.CONV_BODY", f"R-{depth}-FPN"]
        )
        ours, theirs = (
            build_model(cfg).backbone.body,
            torchvision.models.get_model(f"resnet{depth}"),
        )
    expected = {
        k: x.shape
        for k, x in theirs.state_dict().items()
        if "fc." not in k and "num_batches" not in k
    }
    assert {
        name.removeprefix("stem."): x.shape for name, x in ours.state_dict().items()
    } == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"MODEL.MASK_ON": False},
        {"MODEL.CLS_AGNOSTIC_BBOX_REG": True, "MODEL.GEOMETRY": "torchvision"},
        {
            "MODEL.FPN.USE_RELU": True,
            "MODEL.FPN.USE_GN": True,
            "DATALOADER.SIZE_DIVISIBILITY": 0,
            "INPUT.MIN_SIZE_TRAIN": 50,
        },
        {
            "MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR": "FPNXconv1fcFeatureExtractor",
            "MODEL.ROI_BOX_HEAD.DILATION": 2,
        },
        {
            "MODEL.ROI_MASK_HEAD.PREDICTOR": "MaskRCNNConv1x1Predictor",
            "MODEL.ROI_MASK_HEAD.RESOLUTION": 14,
        },
        {
            "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 0,
            "MODEL.RPN.NMS_THRESH": 0,
            "MODEL.ROI_HEADS.NMS": 0,
        },
        {"MODEL.RPN.ANCHOR_SIZES": ((8, 12), (16, 24), (32, 40), (48, 56), (64, 72))},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_variants_train_every_parameter_and_detect(settings, shapes):
    model, batch = tiny_model(settings), first_batch(shapes, settings)
    losses = {name: x for name, x in model(batch).items() if name.startswith("loss_")}
    sum(x.total / x.count for x in losses.values()).backward()
    assert ("loss_mask" in losses) == settings.get("MODEL.MASK_ON", True)
    assert all(x.grad.isfinite().all() for x in model.parameters())
    assert model.eval().detect(batch.images, batch.sizes).images.bincount().tolist() == [10, 10]


def test_a_narrow_strided_1x1_has_torchs_gradient():
    layer = Conv2d(6, 4, 1, 2, bias=False).to(memory_format=torch.channels_last)
    x = torch.randn(2, 6, 15, 24).contiguous(memory_format=torch.channels_last)
    (ours,) = torch.autograd.grad(layer_then_norm(layer, nn.Tanh(), x).sum(), layer.weight)
    (theirs,) = torch.autograd.grad(layer.double()(x.double()).tanh().sum(), layer.weight)
    torch.testing.assert_close(ours, theirs.float(), atol=1e-4, rtol=1e-4)


def test_a_batch_without_objects_trains_as_background(shapes):
    model, batch = tiny_model(), first_batch(shapes)
    terms = model(batch._replace(valid=batch.valid & False, labels=batch.labels * 0))
    sum(x.total for name, x in terms.items() if name.startswith("loss_")).backward()
    assert terms["loss_classifier"].total > 0
    assert (
        terms["loss_mask"].total
        == terms["loss_box_reg"].total
        == terms["loss_rpn_box_reg"].total
        == 0
    )
    assert all(x.grad.isfinite().all() for x in model.parameters())  # DDP needs every gradient.


def test_padding_is_zero_after_normalising():
    images = torch.randint(256, (1, 4, 6, 3), dtype=torch.uint8)
    x = tiny_model().normalize(images, torch.tensor([[3, 5]]))[0]
    torch.testing.assert_close(x[0, :3, :5], images[0, :3, :5, 2] - 102.9801)
    assert not x[:, 3:].any()
    assert not x[:, :, 5:].any()


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("nms_slots", [2048, 60, 12], ids=["all", "enough", "too few"])
@pytest.mark.parametrize("nms_threshold", [0, 0.3])
def test_padded_candidates_give_the_plain_detections(
    geometry, nms_slots, nms_threshold, monkeypatch
):
    monkeypatch.setattr("detbench.modeling.postprocessor._NMS_SLOTS", nms_slots)
    boxes, scores = random_boxes(600, within=40), torch.rand(3, 200)
    boxes[::17, 2] = boxes[::17, 0]
    boxes[5::23] = torch.nan
    scores[1] = 0
    labels = torch.randint(1, 3, (600,))
    keep = PostProcessor(0.2, nms_threshold, 12, GEOMETRIES[geometry])

    def candidates(mode):
        image, slot, own = mode.candidates(scores, scores > keep.min_score)
        return Detections(image, boxes[image * 200 + slot], own, labels[image * 200 + slot], {})

    expected = keep(candidates(PLAIN), 3)
    assert len(expected.boxes) > 15
    torch.testing.assert_close(keep.from_padded(candidates(FAST), 3, FAST), expected)
