"""Each norm by itself, and converting between them."""

import copy
import sys
import types

import foreign
import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import ROOT, everywhere, python, tiny_model, torchrun
from torch import nn

from detbench import NORM_FUNC, convert_norms
from detbench.acceleration.obstacles import fixed_shape_obstacle
from detbench.errors import InputError
from detbench.modeling.components import components_of
from detbench.norms import apex
from detbench.norms.batch import SyncBatchNorm

NORMS = ["FrozenBN", "BN", "SyncBN", "ApexSyncBN", "GroupNorm"]


@pytest.mark.parametrize(("ranks", "mode"), [(2, "eager"), (3, "eager"), (2, "inductor")])
def test_sync_bn_equals_float64_batch_norm_on_the_joined_batch(ranks, mode):
    assert (
        python(*torchrun(ranks), ROOT / "tests/scripts/sync_bn.py", mode).count("agrees") == ranks
    )


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(
    "shape", [(6, 32), (1, 32), (0, 32), (0, 32, 3, 3), (2, 32, 5), (2, 32, 3, 3), (2, 32, 2, 2, 2)]
)
def test_every_norm_takes_any_dimensions_and_any_row_count(name, shape):
    layer, x = NORM_FUNC[name](32), torch.randn(shape, requires_grad=True)
    for mode in (True, False):
        y = layer.train(mode)(x)
        y.square().sum().backward()
        assert y.shape == x.shape
        assert all(t.isfinite().all() for t in (y, x.grad, *layer.buffers()))


@pytest.mark.parametrize("name", NORMS)
def test_a_wrong_channel_count_gives_both_numbers(name):
    with pytest.raises(InputError, match=r"built for 32 channels.*has 64 channels"):
        NORM_FUNC[name](32)(torch.randn(2, 64, 4, 4))


@pytest.mark.parametrize("name", ["BN", "SyncBN"])
@pytest.mark.parametrize("momentum", [0.3, None])
def test_padded_rows_enter_no_statistic(name, momentum):
    ours, theirs = (
        NORM_FUNC[name](3, eps=1e-3, momentum=momentum),
        nn.BatchNorm2d(3, 1e-3, momentum),
    )
    for _ in range(2):
        x, probe = (torch.randn(7, 3, 2, 2, requires_grad=True) for _ in range(2))
        valid = torch.tensor([1, 0, 1, 1, 0, 0, 1], dtype=torch.bool)
        outputs = ours(x, valid)[valid], theirs(x[valid])
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(
            *(
                torch.autograd.grad(y, [x, *m.parameters()], probe[valid])
                for y, m in zip(outputs, (ours, theirs), strict=True)
            )
        )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", NORMS[:4])
def test_ordinary_batch_norm_state_loads_and_gives_its_eval_output(name):
    theirs, ours, x = (
        foreign.trained_looking(nn.BatchNorm2d(8)),
        NORM_FUNC[name](8),
        torch.randn(2, 8, 3, 3),
    )
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours.eval()(x), theirs(x))
    assert all(
        torch.equal(value, theirs.state_dict()[key]) for key, value in ours.state_dict().items()
    )


def users_model():
    twice = nn.BatchNorm2d(4, eps=1e-3, momentum=0.3)
    convs = nn.Conv2d(3, 4, 1), twice, nn.Conv2d(4, 4, 1), twice
    return nn.Sequential(*convs, nn.Flatten(), nn.BatchNorm1d(16, affine=False).eval()).double()


def test_conversion_and_back_keeps_everything():
    model, x = users_model(), torch.randn(5, 3, 2, 2).double()
    original, parameters = copy.deepcopy(model), list(model.parameters())

    assert convert_norms(model, "SyncBN") is model

    assert isinstance(model[1], SyncBatchNorm)
    assert model[1] is model[3]
    assert (model[1].eps, model[1].momentum, model[1].training, model[5].training) == (
        1e-3,
        0.3,
        True,
        False,
    )
    torch.testing.assert_close(model(x), original(x))
    convert_norms(model, "BN")
    assert repr(model) == repr(original)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), original.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["SyncBN", "FrozenBN"])
def test_conversion_keeps_the_device_and_takes_a_bare_norm(name):
    assert {
        x.device.type for x in convert_norms(users_model().to("meta"), name).state_dict().values()
    } == {"meta"}
    assert isinstance(convert_norms(nn.SyncBatchNorm(3), name), NORM_FUNC[name])


def test_freezing_keeps_the_eval_output():
    network, x = foreign.resnet("resnet18"), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(
        convert_norms(copy.deepcopy(network), "FrozenBN").train()(x),
        network(x),
        rtol=1e-4,
        atol=1e-4,
    )


class TheirFrozenNorm(nn.Module):
    """As maskrcnn-benchmark's forks have it: four buffers, and no epsilon."""

    def __init__(self, channels):
        super().__init__()
        for name, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            self.register_buffer(name, torch.full((channels,), float(value)))

    def forward(self, x):
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, eps=1e-30
        )


@pytest.mark.parametrize(
    "kind", [torchvision.ops.FrozenBatchNorm2d, TheirFrozenNorm, nn.BatchNorm2d]
)
def test_folded_layers_become_live_only_with_batches_to_recalibrate_on(kind):
    folded, x = kind(4), torch.randn(64, 3, 4, 4) * 5 + 3
    folded.weight.data.uniform_(2, 3)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), folded)
    expected = model.eval()(x)
    with pytest.raises(InputError, match="folded statistics"):
        convert_norms(model.train(), "SyncBN")
    with pytest.raises(TypeError):
        convert_norms(model, "SyncBN", [(x, "its labels")])
    assert model[1] is folded

    convert_norms(model, "SyncBN", lambda: model(x))

    assert isinstance(model[1], SyncBatchNorm)
    assert model[1].training
    assert model[1].weight.requires_grad
    torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-4)


def test_conversions_that_would_change_the_function_are_refused():
    class WithActivation(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    with pytest.raises(InputError, match="no batch statistics"):
        convert_norms(users_model(), "GN")
    with pytest.raises(InputError, match="own forward"):
        convert_norms(nn.Sequential(WithActivation(3)), "SyncBN")


def test_data_parallel_is_an_error_that_names_ddp():
    with pytest.raises(InputError, match="DDP"):
        convert_norms(nn.DataParallel(users_model()), "SyncBN")
    with pytest.raises(InputError, match="DDP"):
        NORM_FUNC["SyncBN"](3)._replicate_for_data_parallel()(torch.randn(2, 3))


class ApexStandIn(nn.modules.batchnorm._BatchNorm):
    """Has the signature of apex 25.05's CUDA class, and the limits that its source shows."""

    def __init__(
        self,
        num_features,
        eps=1e-5,
        momentum=0.1,
        affine=True,
        track_running_stats=True,
        process_group=None,
        channel_last=False,
        fuse_relu=False,
    ):
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.options, self.calls = (process_group, channel_last, fuse_relu), 0

    def forward(self, input, z=None):
        assert z is None and input.numel() and input.dtype != torch.bfloat16
        assert self.training or input.dim() > 2
        self.calls += 1
        mean, var = self.running_mean.clone(), self.running_var.clone()
        output = F.batch_norm(
            input, mean, var, self.weight, self.bias, self.training, self.momentum, self.eps
        )
        self.running_mean.data, self.running_var.data = mean, var
        return output


@pytest.fixture
def install_apex(monkeypatch):
    def install(layer):
        monkeypatch.setitem(sys.modules, "apex", types.ModuleType("apex"))
        monkeypatch.setitem(
            sys.modules, "apex.parallel", layer and types.SimpleNamespace(SyncBatchNorm=layer)
        )
        apex._layer_class.cache_clear()

    yield install
    apex._layer_class.cache_clear()


def test_apex_is_used_where_it_imports(install_apex, caplog):
    install_apex(ApexStandIn)
    layer = NORM_FUNC["ApexSyncBN"](4, eps=1e-3, momentum=0.2)
    assert (layer.eps, layer.momentum, layer.options) == (1e-3, 0.2, (None, False, False))
    assert layer(torch.randn(2, 4, 3, 3).bfloat16()).dtype == torch.bfloat16
    assert layer.eval()(torch.randn(2, 4)).shape == (2, 4)
    assert layer.calls == 1
    assert layer.state_dict().keys() == nn.BatchNorm2d(4).state_dict().keys()
    assert not caplog.records


def test_apex_stays_out_of_the_heads_and_the_graphs(install_apex, monkeypatch):
    install_apex(ApexStandIn)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    model = tiny_model(everywhere("ApexSyncBN") | {"MODEL.DEVICE": "cuda"})
    for part, norms in ((x.name, x.norms) for x in components_of(model)):
        assert all(isinstance(x, SyncBatchNorm if "head" in part else ApexStandIn) for x in norms)
    assert "apex" in fixed_shape_obstacle(model)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (None, "does not import"),
        (
            type("Fallback", (ApexStandIn,), {"syncbn_import_error": None}),
            "lacks its CUDA extension",
        ),
        (ApexStandIn, "only on a GPU"),
    ],
)
def test_otherwise_ours_stands_in_with_one_warning(layer, reason, install_apex, caplog):
    install_apex(layer)
    model = tiny_model(everywhere("ApexSyncBN"))
    assert isinstance(model.backbone.body.stem.bn1, SyncBatchNorm)
    assert [reason in record.message for record in caplog.records] == [True]
