"""Which modules count as a component's norms."""

import copy
import inspect
import pickle

import pytest
import torch
from support.families import C4, FAMILIES
from support.helpers import TINY, everywhere, tiny_model
from torch import nn

from detbench import BACKBONES, NORM_FUNC, ROI_HEADS, load_config
from detbench.modeling.components import components_of
from detbench.norms.build import build_norm

PLUGIN_BODY = {"MODEL.BACKBONE.CONV_BODY": "Mine-FPN"}


class Scale(nn.Module):
    """A norm that neither its base class nor its state gives away."""

    def __init__(self, channels, start=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels, 1, 1), start))

    def forward(self, x):
        return x * self.weight


def make_scale(channels, start=1.0):
    return Scale(channels, start)


@pytest.fixture(autouse=True)
def private_registries(monkeypatch):
    for registry in (BACKBONES, NORM_FUNC, ROI_HEADS):
        monkeypatch.setattr(registry, "_factories", dict(registry))


def register_body(make_layers):
    @BACKBONES.register("Mine")
    def build(cfg, norm):
        body = nn.Sequential(*make_layers(norm))
        body.out_channels = [4] * 4
        return body


def component(model, name):
    return next(component for component in components_of(model) if component.name == name)


def test_an_activation_in_a_plugin_body_is_no_norm():
    register_body(lambda norm: [nn.Conv2d(3, 4, 1, bias=False), nn.GELU(), norm(4)])
    body = component(tiny_model(PLUGIN_BODY), "backbone")
    assert body.is_plugin
    assert body.norms == [body.module[2]]


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm2d(4),
        nn.BatchNorm2d(4, track_running_stats=False),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4),
        nn.LayerNorm(4),
    ],
    ids=str,
)
def test_a_plugin_heads_norm_is_found_behind_a_bias(norm):
    layers = [nn.Conv2d(4, 4, 1), norm, nn.Conv2d(4, 4, 1, bias=False), nn.GELU()]
    ROI_HEADS.register("mine")(lambda cfg, channels: nn.Sequential(*layers))
    model = tiny_model({"MODEL.ROI_HEADS.PLUGIN_HEADS": "mine"})
    assert component(model, "mine head").norms == [norm]


def test_a_module_with_statistics_is_a_norm():
    norm = Scale(4)
    norm.register_buffer("running_var", torch.ones(4))
    register_body(lambda _: [nn.Conv2d(3, 4, 1), norm, Scale(4)])
    assert component(tiny_model(PLUGIN_BODY), "backbone").norms == [norm]


@pytest.mark.parametrize("factory", [Scale, make_scale])
def test_what_the_factory_made_is_a_norm_in_copies_too(factory):
    NORM_FUNC.register("Scale")(factory)
    register_body(lambda norm: [nn.Conv2d(3, 4, 1), norm(4)])
    model = tiny_model(PLUGIN_BODY | {"MODEL.RESNETS.NORM_FUNC": "Scale"})
    for version in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        (norm,) = component(version, "backbone").norms
        assert norm is version.backbone.body[1]
        assert list(norm.state_dict()) == ["weight"]


def test_a_norm_that_wraps_another_counts_once():
    NORM_FUNC.register("Wrapped")(lambda channels: nn.Sequential(nn.BatchNorm2d(channels)))
    register_body(lambda norm: [nn.Conv2d(3, 4, 1), norm(4)])
    body = component(tiny_model(PLUGIN_BODY | {"MODEL.RESNETS.NORM_FUNC": "Wrapped"}), "backbone")
    assert body.norms == [body.module[1]]


def test_plugins_get_a_factory_that_behaves_like_the_registered_one():
    NORM_FUNC.register("Class")(Scale)
    NORM_FUNC.register("Function")(make_scale)
    cfg = load_config(TINY)
    assert build_norm(cfg, "FPN", "Class", on_rois=False) is Scale

    factory = pickle.loads(pickle.dumps(build_norm(cfg, "FPN", "Function", on_rois=False)))
    assert inspect.signature(factory) == inspect.signature(make_scale)
    assert factory(channels=2, start=3.0).weight.flatten().tolist() == [3, 3]


@pytest.mark.parametrize(
    "settings",
    [
        everywhere("BN"),
        everywhere("BN") | {"MODEL.RESNETS.STAGE_WITH_CONTEXT": "1,1,1,1"},
        everywhere("BN") | FAMILIES["DCN"][0],
        C4 | {"MODEL.RESNETS.NORM_FUNC": "BN"},
    ],
    ids=["FPN", "GCNet", "DCN", "C4"],
)
def test_built_in_components_list_their_batch_norms_with_one_of_them_first(settings):
    for part in components_of(tiny_model(settings)):
        batch_norms = [x for x in part.module.modules() if isinstance(x, NORM_FUNC["BN"])]
        assert part.norms[0] is batch_norms[0]
        assert [norm for norm in part.norms if list(norm.buffers())] == batch_norms
