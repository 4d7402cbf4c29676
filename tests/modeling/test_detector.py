"""Bodies, and whole detectors in training and detection."""

import pytest
import torch
import torchvision
from support.helpers import first_batch, random_boxes, tiny_model
from torch import nn

from detbench import build_model, load_config
from detbench.modeling.layers import Conv2d, layer_then_norm
from detbench.modeling.postprocessor import PostProcessor
from detbench.ops.geometry import GEOMETRIES
from detbench.ops.modes import FAST, PLAIN
from detbench.structures import Detections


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
