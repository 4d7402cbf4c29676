"""Weights of each format, against an independent network with that format's conventions."""

import io
import os
import pickle
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from support import foreign
from support.helpers import read, shared
from torch import nn

from detbench import build_model, load_config, load_weights
from detbench.weights.read import parse_weights


def detector(depth=50, settings=None):
    body = {"MODEL.BACKBONE.CONV_BODY": f"R-{depth}-FPN", "MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 8}
    return build_model(load_config("e2e_faster_rcnn_R_50_FPN_1x.yaml", body | (settings or {})))


@pytest.fixture
def agree(tmp_path):
    """Check that a file gives a model the network's features. The file's name always misleads."""

    def check(data, model, network, *, caffe=False):
        (tmp_path / "R-50.pkl").write_bytes(data)
        report = load_weights(model, tmp_path / "R-50.pkl")
        (tmp_path / "R-50.pkl").unlink()
        images, sizes = (
            torch.randint(256, (1, 64, 96, 3), dtype=torch.uint8),
            torch.tensor([[64, 96]]),
        )
        ours = model.eval().backbone.body(model.normalize(images, sizes), sizes)[-1]
        theirs = foreign.c5(network, images, caffe=caffe)
        assert 0 < theirs.norm() < torch.inf
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
        assert not any(name.startswith("backbone.body") for name in report.reset)

    return check


def torch_file(content, **options):
    file = io.BytesIO()
    torch.save(content, file, **options)
    return file.getvalue()


def transformers_names(state):
    """Rename by position, from the published list of microsoft/resnet-50's keys."""
    theirs = sorted(
        x
        for x in read(shared("data", "weights_meta", "microsoft__resnet-50.json"))["keys"]
        if x.startswith("resnet")
    )
    order = ["conv1", "bn1", "conv2", "bn2", "conv3", "bn3", "downsample"]

    def place(key):
        parts = ["", "", *key.split(".")] if not key.startswith("layer") else key.split(".")
        return parts[0], parts[1], order.index(parts[2]), parts[3:]

    ours = sorted((x for x in state if not x.startswith("fc.")), key=place)
    return {name: state[key] for name, key in zip(theirs, ours, strict=True)}


WRITERS = {
    "torchvision": torch_file,
    "torch before 1.6": partial(torch_file, _use_new_zipfile_serialization=False),
    "torch's first tar": foreign.old_tar,
    "a training script's": lambda x: torch_file(
        {"epoch": 9, "state_dict": {f"module.{k}": v for k, v in x.items()}}
    ),
    "timm": safetensors.torch.save,
    "DETR": lambda x: safetensors.torch.save(
        {f"model.backbone.conv_encoder.model.{k}": v for k, v in x.items()}
    ),
    "transformers": lambda x: safetensors.torch.save(transformers_names(x)),
    "detectron2": foreign.detectron2_pickle,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_backbones_with_statistics(writer, agree):
    network = foreign.resnet()
    agree(WRITERS[writer](network.state_dict()), detector(), network)


@pytest.mark.parametrize("norm", ["FrozenBN", "SyncBN"])
def test_basic_blocks_and_another_epsilon(norm, agree):
    network, settings = (
        foreign.resnet("resnet18"),
        {"MODEL.RESNETS.NORM_FUNC": norm, "MODEL.BATCH_NORM.EPSILON": 1e-3},
    )
    agree(torch_file(network.state_dict()), detector(18, settings), network)


def test_the_tar_writer_of_these_tests_writes_what_torch_reads(tmp_path):
    state = nn.BatchNorm2d(3).state_dict() | {"kernel": torch.randn(2, 3, 1, 4)}
    (tmp_path / "old.pth").write_bytes(foreign.old_tar(state))
    theirs = torch.load(tmp_path / "old.pth", weights_only=False)
    assert torch.equal(theirs["kernel"], state["kernel"])
    assert torch.equal(theirs["running_var"], state["running_var"])


@pytest.mark.parametrize(
    "write",
    [
        foreign.python2_pickle,
        lambda x: foreign.python2_pickle({"blobs": x}),
        *(partial(pickle.dumps, protocol=n) for n in (0, 2, 5)),
    ],
)
def test_caffe2_resnet(write, agree):
    network = foreign.move_strides_to_1x1(foreign.resnet())
    agree(write(foreign.caffe2_blobs(network.state_dict())), detector(), network, caffe=True)


def test_caffe2_resnext_has_its_stride_in_the_3x3(agree):
    network = foreign.resnet("resnext50_32x4d")
    model = detector(50, {"MODEL.RESNETS.NUM_GROUPS": 32, "MODEL.RESNETS.WIDTH_PER_GROUP": 4})
    agree(
        foreign.python2_pickle(foreign.caffe2_blobs(network.state_dict())),
        model,
        network,
        caffe=True,
    )


def test_caffe2_statistics_are_used_where_a_file_has_them(agree, caplog):
    network = foreign.move_strides_to_1x1(foreign.resnet())
    fields = {"s": "weight", "b": "bias", "rm": "running_mean", "riv": "running_var"}
    stem = {
        f"res_conv1_bn_{k}": getattr(network.bn1, x).detach().numpy() for k, x in fields.items()
    }
    agree(
        pickle.dumps(foreign.caffe2_blobs(network.state_dict()) | stem),
        detector(),
        network,
        caffe=True,
    )
    assert "may expect another PIXEL_STD" in caplog.text


def test_caffe2_group_norm(agree):
    network = torchvision.models.resnet50(norm_layer=partial(nn.GroupNorm, 32))
    for parameter in (x for x in network.parameters() if x.dim() == 1):
        parameter.data.uniform_(0.2, 1)
    data = foreign.python2_pickle({"blobs": foreign.caffe2_blobs(network.state_dict())})
    agree(data, detector(50, {"MODEL.RESNETS.NORM_FUNC": "GN"}), network, caffe=True)


@pytest.mark.parametrize(
    "name",
    [
        "R-50-GN",
        "X-101-32x8d",
        *(
            f"e2e_{x}"
            for x in ("mask_rcnn_R-50-FPN", "mask_rcnn_R-50-C4", "keypoint_rcnn_R-50-FPN")
        ),
        "R-50",
        "R-101",
    ],
)
def test_caffe2_blobs_go_where_the_original_put_them(name, tmp_path):
    listing = read(shared("reference", "caffe2", f"{name}.keys.json"))
    blobs = {
        blob: np.full(x["shape"], number, np.float32)
        for number, (blob, x) in enumerate(listing["blobs"].items())
    }
    (tmp_path / "a.pkl").write_bytes(
        pickle.dumps(
            {"blobs": blobs, "cfg": "NUM_GPUS: 8"} if listing["wrapped_in_blobs"] else blobs
        )
    )
    model = build_model(load_config(shared("reference", "configs", listing["legacy_config"])))

    report = load_weights(model, tmp_path / "a.pkl")

    (tmp_path / "a.pkl").unlink()
    state = model.state_dict()
    expected = {x["key"]: number for number, x in enumerate(listing["blobs"].values()) if x["key"]}
    assert {key: state[key].unique().item() for key in expected} == expected
    assert bool(report.reset) != name.startswith("e2e")


@pytest.mark.parametrize(
    ("name", "depth"),
    [
        ("timm__resnet18.a1_in1k", 18),
        ("timm__resnet50.a1_in1k", 50),
        ("microsoft__resnet-50", 50),
        ("facebook__detr-resnet-50", 50),
    ],
)
def test_published_key_lists_fill_the_whole_body(name, depth):
    keys = read(shared("data", "weights_meta", f"{name}.json"))["keys"]
    weights = parse_weights(
        name, {key: torch.empty(shape, device="meta") for key, shape in keys.items()}
    )
    body = {
        k: x.shape for k, x in detector(depth).state_dict().items() if k.startswith("backbone.body")
    }
    assert {k: x.shape for k, x in weights.tensors.items() if "num_batches" not in k} == body


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    "write", [pickle.dumps, torch_file, WRITERS["torch before 1.6"], partial(foreign.old_tar, {})]
)
def test_a_file_that_names_any_other_global_is_refused_unrun(write, train, tmp_path):
    (tmp_path / "a.pkl").write_bytes(write({"conv1_w": MakesAFolder(tmp_path / "ran")}))
    message = train({"MODEL.WEIGHT": tmp_path / "a.pkl"}, status=2).err
    assert "mkdir, and loading it could run code" in message
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "writer", ["torchvision", "torch before 1.6", "torch's first tar", "timm", "detectron2"]
)
@pytest.mark.parametrize("share", [0.001, 0.5])
def test_a_truncated_file_is_refused(writer, share, train, tmp_path):
    data = WRITERS[writer]({"conv1.weight": torch.randn(64, 3, 7, 7)})
    (tmp_path / "a.pkl").write_bytes(data[: int(len(data) * share)])
    assert "is truncated" in train({"MODEL.WEIGHT": tmp_path / "a.pkl"}, status=2).err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n<!DOCTYPE html><html>403</html>", "an HTML page"),
        (b'<?xml version="1.0"?><Error>AccessDenied</Error>', "an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"", "is empty"),
        (pickle.dumps([1, 2]), "no named tensors"),
        (pickle.dumps({"conv1_w": np.array([None])}), "numpy.dtype(object)"),
    ],
)
def test_what_is_not_weights_is_named(data, message, train, tmp_path):
    (tmp_path / "R-50.pkl").write_bytes(data)
    assert message in train({"MODEL.WEIGHT": tmp_path / "R-50.pkl"}, status=2).err


def test_r101_weights_for_r50(cli, shapes, folder, tmp_path):
    (tmp_path / "a.pkl").write_bytes(
        pickle.dumps(foreign.caffe2_blobs(foreign.resnet("resnet101").state_dict()))
    )
    settings = ["DATASETS.TRAIN", shapes, "MODEL.WEIGHT", tmp_path / "a.pkl", "OUTPUT_DIR", folder]
    message = cli(
        "train", "--config", "e2e_mask_rcnn_R_50_FPN_1x.yaml", "--skip-test", *settings, status=2
    ).err
    (tmp_path / "a.pkl").unlink()
    assert "The file is a ResNet-101 and the model a ResNet-50" in message
