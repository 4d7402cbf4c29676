"""What loading does with weights, whatever their format."""

import pytest
import torch
import torchvision
from support.helpers import TINY, read, saved, tiny_model, write

from detbench import build_model, load_config, load_weights
from detbench.errors import InputError


@pytest.fixture
def resnet18(tmp_path):
    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "resnet18.pth")
    return {
        "MODEL.WEIGHT": tmp_path / "resnet18.pth",
        "MODEL.RESNETS.STEM_OUT_CHANNELS": 64,
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
        "SOLVER.MAX_ITER": 1,
    }


def test_a_run_follows_the_weights_and_refuses_a_contradiction(resnet18, train, folder):
    message = train(resnet18 | {"INPUT.PIXEL_STD": (1, 1, 1)}, status=2).err
    assert "INPUT.PIXEL_STD is (1.0, 1.0, 1.0), but they expect (0.229, 0.224, 0.225)" in message

    assert (
        "WARNING"
        in train(resnet18 | {"INPUT.PIXEL_STD": (1, 1, 1), "MODEL.WEIGHT_CHECK": False}).err
    )
    stored = saved(folder)["config"]
    assert (stored["INPUT"]["PIXEL_STD"], stored["INPUT"]["PIXEL_MEAN"]) == (
        [1, 1, 1],
        [0.485, 0.456, 0.406],
    )
    assert (stored["INPUT"]["TO_BGR255"], stored["MODEL"]["RESNETS"]["STRIDE_IN_1X1"]) == (
        False,
        False,
    )


def test_a_backbone_cannot_be_tested(resnet18, cli, arguments):
    assert "no trained weights for backbone.fpn" in cli("test", *arguments(resnet18), status=2).err


def test_legacy_frozen_norms_have_no_epsilon_but_ours_do(tmp_path):
    model, x = tiny_model(), torch.randn(1, 8, 2, 2)
    model.backbone.body.stem.bn1.running_var.copy_(torch.logspace(-9, 0, 8))
    torch.save(model.state_dict(), tmp_path / "ours.pth")
    torch.save(dict(model.state_dict()), tmp_path / "legacy.pth")
    for name, eps in [("ours.pth", 1e-5), ("legacy.pth", 0)]:
        load_weights(model, tmp_path / name)
        expected = x / (torch.logspace(-9, 0, 8) + eps).sqrt()[:, None, None]
        torch.testing.assert_close(model.backbone.body.stem.bn1(x), expected, rtol=1e-4, atol=0)


def test_a_checkpoint_as_weight_starts_anew_and_keeps_classes_by_name(
    train, folder, shapes, tmp_path
):
    train()
    data = read(shapes)
    data["categories"] = [
        {"id": 3, "name": "triangle"},
        {"id": 1, "name": "coin"},
        {"id": 2, "name": "tile"},
        {"id": 9, "name": "disc"},
    ]
    other = f"{write(tmp_path / 'other.json', data)}::{shapes.with_suffix('')}"
    settings = {
        "MODEL.WEIGHT": folder / "model_final.pth",
        "DATASETS.TRAIN": other,
        "OUTPUT_DIR": tmp_path / "new",
    }

    printed = train(settings | {"SOLVER.BASE_LR": 0, "SOLVER.MAX_ITER": 1}).out

    assert "iter: 1 " in printed
    assert "roi_heads.box.predictor.cls_score, roi_heads.box.predictor.bbox_pred" in printed
    old, new = saved(folder)["model"], saved(tmp_path / "new")["model"]
    for name in old:
        if old[name].shape == new[name].shape:
            assert torch.equal(old[name], new[name])
        else:
            before, after = old[name].unflatten(0, (4, -1)), new[name].unflatten(0, (5, -1))
            assert torch.equal(after[[0, 1, 4]], before[[0, 3, 1]])


def test_a_built_model_refuses_weights_that_need_other_settings(train, folder):
    train({"MODEL.ROI_HEADS.BBOX_REG_WEIGHTS": "1,1,1,1"})
    with pytest.raises(InputError, match=r"BBOX_REG_WEIGHTS .* before calling build_model"):
        load_weights(tiny_model().double(), folder / "model_final.pth")


def test_a_bare_state_dict_with_dead_channels_keeps_its_epsilon_and_warns(tmp_path, caplog):
    model = tiny_model().double()
    model.backbone.body.stem.bn1.running_var[0] = 0
    torch.save(dict(model.state_dict()), tmp_path / "a.pth")
    load_weights(model, tmp_path / "a.pth")
    assert model.backbone.body.stem.bn1.running_var[1].item() == pytest.approx(1 - 1e-5, abs=1e-7)
    assert "does not hold its preprocessing" in caplog.text


def test_other_mismatches_in_a_detector_are_errors(train, folder):
    train()
    for settings, message in [
        ({"MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 16}, r"fc6\.weight is \[32, 784\] in the file"),
        ({"MODEL.FPN.USE_GN": True}, "another kind of norm .* no training data"),
        ({"MODEL.GEOMETRY": "aligned"}, "they expect 'legacy'"),
    ]:
        with pytest.raises(InputError, match=message):
            load_weights(tiny_model(settings), folder / "model_final.pth")


def test_stored_anchors_win_only_over_a_config_that_did_not_change_them(train, folder, tmp_path):
    train()
    torch.save({"model": dict(saved(folder)["model"])}, tmp_path / "legacy.pth")
    anchors = "rpn.anchor_generator.cell_anchors.0"
    for file, replaced in [(folder / "model_final.pth", False), (tmp_path / "legacy.pth", True)]:
        model = tiny_model({"MODEL.RPN.ANCHOR_SIZES": (8, 9, 10, 11, 12)})
        load_weights(model, file)
        assert torch.equal(model.state_dict()[anchors], saved(folder)["model"][anchors]) == replaced


def test_a_legacy_run_folder_resumes_with_its_momentum(train, folder):
    model = build_model(load_config(TINY, ["MODEL.ROI_BOX_HEAD.NUM_CLASSES", 4]))
    sgd = torch.optim.SGD([{"params": [x]} for x in model.parameters()], 0.1, 0.9)
    for number, parameter in enumerate(model.parameters(), 1):
        sgd.state[parameter]["momentum_buffer"] = torch.full_like(parameter, 1e6 * number)
    folder.mkdir()
    torch.save(
        {"model": dict(model.state_dict()), "optimizer": sgd.state_dict(), "iteration": 3},
        folder / "model_0000003.pth",
    )
    (folder / "last_checkpoint").write_text("./elsewhere/model_0000003.pth")

    assert "at iteration 3" in train({"SOLVER.BASE_LR": 0}).out

    for number, momentum in enumerate(saved(folder)["optimizer"]["momentum"].values(), 1):
        assert momentum.mean().item() == pytest.approx(0.9e6 * number, rel=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.update(format_version=99), "Upgrade detbench"),
        (
            lambda x: x["model"]["rpn.head.conv.bias"].fill_(torch.nan),
            "NaN or infinite values in rpn.head",
        ),
        (lambda x: x["model"].pop("rpn.head.conv.bias"), "lacks rpn.head.conv"),
        (lambda x: x.clear(), "holds no ResNet"),
    ],
)
def test_unusable_checkpoints_are_explained(change, message, train, folder):
    train({"SOLVER.MAX_ITER": 1})
    content = saved(folder)
    change(content)
    torch.save(content, folder / "changed.pth")
    with pytest.raises(InputError, match=message):
        load_weights(tiny_model(), folder / "changed.pth")
