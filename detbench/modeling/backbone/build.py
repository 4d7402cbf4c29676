"""Builds a backbone from a config. `CONV_BODY` names a body and a neck, as in `R-50-FPN`."""

import re
from collections.abc import Callable
from functools import partial

from torch import nn

from detbench.config.node import Config
from detbench.errors import InputError, suggest
from detbench.modeling.backbone.adapters import Adapter, LevelNorms, ViTPyramid
from detbench.modeling.backbone.base import Backbone, BodySpec
from detbench.modeling.backbone.context import GlobalContext
from detbench.modeling.backbone.deformable import DeformableConv
from detbench.modeling.backbone.fpn import FPN, LastLevelP6P7
from detbench.modeling.backbone.lean import LEAN_STRIDES, LeanBackbone, LeanNeck, channels_by_stride
from detbench.modeling.backbone.resnet import (
    BLOCKS_PER_STAGE,
    STAGE_STRIDES,
    Res5,
    ResNet,
    ResNetShape,
    StageLayers,
)
from detbench.modeling.backbone.timm.architecture import check_name, timm_name
from detbench.modeling.backbone.timm.body import build_timm_body
from detbench.modeling.layers import conv
from detbench.norms.build import build_norm, build_optional_norm
from detbench.norms.registry import NormFactory
from detbench.registry import BACKBONES

STRIDES: dict[str, tuple[int, ...]] = {
    "FPN": (4, 8, 16, 32, 64),
    "C4": (16,),
    "C5": (32,),
    "FPN-RETINANET": (8, 16, 32, 64, 128),
}
"""The strides of the feature maps that each neck returns."""

_FPN_NECKS = ("FPN", "FPN-RETINANET")
_WHOLE_BODY = 5  # as FREEZE_CONV_BODY_AT counts
_PLUGIN_STRIDES = (4, 8, 16, 32)
_RESNET_DEPTHS = {f"R-{depth}": depth for depth in BLOCKS_PER_STAGE}

BodyBuilder = Callable[[Config, int], tuple[nn.Module, BodySpec]]
"""`(cfg, max_stride) -> (body, spec)`. The body leaves out any stage beyond that stride."""


def _build_resnet(cfg: Config, max_stride: int) -> tuple[ResNet, BodySpec]:
    stages = [
        _stage_layers(cfg, index)
        for index, stride in enumerate(STAGE_STRIDES)
        if stride <= max_stride
    ]
    body = ResNet(
        _resnet_shape(cfg),
        stages,
        stem_norm=_body_norm(cfg, "STEM_FUNC"),
        norm=_body_norm(cfg, "TRANS_FUNC"),
        freeze_at=cfg.MODEL.BACKBONE.FREEZE_CONV_BODY_AT,
    )
    spec = BodySpec(
        channels=body.out_channels,
        strides=body.strides,
        stages=dict(body.named_children()),
        depths={path: depth for depth, path in enumerate(reversed(body.layer_paths()))},
        takes_image_sizes=True,
    )
    return body, spec


BUILT_IN_BODIES: dict[str, BodyBuilder] = dict.fromkeys(_RESNET_DEPTHS, _build_resnet)


def split_body(name: str) -> tuple[str, str]:
    """Split a name such as `R-50-FPN` into those of the body and the neck, or refuse it."""
    match = re.fullmatch(f"(.+?)-({'|'.join(STRIDES)})", name)
    if match:
        body, neck = match.groups()
        if (architecture := timm_architecture(name)) is not None:
            check_name(architecture)
        is_known = body in BUILT_IN_BODIES or body in BACKBONES or architecture is not None
        if body in _RESNET_DEPTHS or (is_known and neck in _FPN_NECKS):
            return body, neck
    bodies = [*BUILT_IN_BODIES, *BACKBONES]
    hint = suggest(name, (f"{body}-{neck}" for body in bodies for neck in STRIDES))
    raise InputError(
        f"MODEL.BACKBONE.CONV_BODY is {name!r}, but detbench has no such body.{hint} Join one of "
        f"{', '.join(bodies)}, timm/NAME with one of -{', -'.join(STRIDES)}. Any body but a "
        "ResNet needs an FPN."
    )


def timm_architecture(conv_body: str) -> str | None:
    """Return the NAME in `timm/NAME-FPN`, or None for any other body, a plug-in's included."""
    body = without_neck(conv_body)
    return None if body in BACKBONES else timm_name(body)


def without_neck(conv_body: str) -> str:
    return re.sub(f"-({'|'.join(STRIDES)})$", "", conv_body)


def level_strides(cfg: Config) -> tuple[int, ...]:
    """Return the strides of the feature maps that a config's backbone returns."""
    _, neck = split_body(cfg.MODEL.BACKBONE.CONV_BODY)
    return LEAN_STRIDES if cfg.MODEL.FPN.NECK == "lean" else STRIDES[neck]


def build_backbone(cfg: Config) -> Backbone:
    body_name, neck = split_body(cfg.MODEL.BACKBONE.CONV_BODY)
    if architecture := timm_architecture(cfg.MODEL.BACKBONE.CONV_BODY):
        return _build_timm_backbone(cfg, architecture, neck)
    if body_name in BUILT_IN_BODIES:
        max_stride = STRIDES[neck][-1]
        body, spec = BUILT_IN_BODIES[body_name](cfg, max_stride)
    else:
        body, spec = _build_plugin_body(cfg, body_name)
    if cfg.MODEL.FPN.NECK == "lean":
        return _build_lean_backbone(cfg, body, spec, adapter=None)
    fpn = _build_fpn(cfg, spec.channels, spec.strides, neck) if neck in _FPN_NECKS else None
    return Backbone(body, spec, fpn)


def build_res5(cfg: Config) -> Res5:
    """Build the ResNet stage that a C4 body leaves to the RoI heads."""
    norm = _body_norm(cfg, "TRANS_FUNC", on_rois=True)
    return Res5(_resnet_shape(cfg), norm, dilation=cfg.MODEL.RESNETS.RES5_DILATION)


def _build_timm_backbone(cfg: Config, architecture: str, neck: str) -> Backbone:
    body, spec = build_timm_body(
        architecture,
        _body_norm(cfg, "TRANS_FUNC"),
        freeze_at=cfg.MODEL.BACKBONE.FREEZE_CONV_BODY_AT,
    )
    adapter: Adapter | None
    if cfg.MODEL.FPN.NECK == "lean":
        widths = tuple(channels_by_stride(spec).values())
        adapter = LevelNorms(widths) if body.patch_size is None else None
        return _build_lean_backbone(cfg, body, spec, adapter)
    if body.patch_size is None:
        adapter = LevelNorms(spec.channels)
    else:
        adapter = ViTPyramid(spec.channels, cfg.MODEL.RESNETS.BACKBONE_OUT_CHANNELS)
    fpn = _build_fpn(cfg, adapter.out_channels, adapter.strides, neck)
    return Backbone(body, spec, fpn, adapter)


def _build_lean_backbone(
    cfg: Config, body: nn.Module, spec: BodySpec, adapter: Adapter | None
) -> LeanBackbone:
    if spec.is_plugin and cfg.MODEL.BACKBONE.FREEZE_CONV_BODY_AT == _WHOLE_BODY:
        body.requires_grad_(False)  # It has no stages to count, but can be frozen as a whole.
    neck = LeanNeck(
        channels_by_stride(spec),
        cfg.MODEL.RESNETS.BACKBONE_OUT_CHANNELS,
        norm=build_optional_norm(cfg, "FPN"),
    )
    return LeanBackbone(body, spec, neck, adapter)


def _build_plugin_body(cfg: Config, name: str) -> tuple[nn.Module, BodySpec]:
    body = BACKBONES[name](cfg, _body_norm(cfg, "TRANS_FUNC"))
    channels = getattr(body, "out_channels", None)
    if not isinstance(channels, list | tuple) or len(channels) != len(_PLUGIN_STRIDES):
        raise InputError(
            f"The backbone {name} needs `out_channels`: its widths at strides 4, 8, 16 and 32."
        )
    spec = BodySpec(
        channels=tuple(channels),
        strides=_PLUGIN_STRIDES,
        stages={"backbone": body},
        is_plugin=True,
    )
    return body, spec


def _build_fpn(cfg: Config, channels: tuple[int, ...], strides: tuple[int, ...], neck: str) -> FPN:
    out_channels = cfg.MODEL.RESNETS.BACKBONE_OUT_CHANNELS
    top_blocks = None
    if neck == "FPN-RETINANET":
        from_c5 = cfg.MODEL.RETINANET.USE_C5
        top_blocks = LastLevelP6P7(channels[-1], out_channels, from_c5=from_c5)
    return FPN(
        in_channels=channels,
        in_strides=strides,
        out_channels=out_channels,
        min_stride=STRIDES[neck][0],
        norm=build_optional_norm(cfg, "FPN"),
        relu=cfg.MODEL.FPN.USE_RELU,
        top_blocks=top_blocks,
    )


def _resnet_shape(cfg: Config) -> ResNetShape:
    body_name, _ = split_body(cfg.MODEL.BACKBONE.CONV_BODY)
    node = cfg.MODEL.RESNETS
    return ResNetShape(
        depth=_RESNET_DEPTHS[body_name],
        stem_channels=node.STEM_OUT_CHANNELS,
        res2_channels=node.RES2_OUT_CHANNELS,
        groups=node.NUM_GROUPS,
        width_per_group=node.WIDTH_PER_GROUP,
    )


def _stage_layers(cfg: Config, index: int) -> StageLayers:
    node = cfg.MODEL.RESNETS
    make_conv: Callable[..., nn.Module] = conv
    if node.STAGE_WITH_DCN[index]:
        make_conv = partial(
            DeformableConv,
            deformable_groups=node.DEFORMABLE_GROUPS,
            modulated=node.WITH_MODULATED_DCN,
        )
    make_context = None
    if node.STAGE_WITH_CONTEXT[index]:
        multiply = node.CONTEXT_FUSION == "multiply"
        make_context = partial(GlobalContext, ratio=node.CONTEXT_RATIO, multiply=multiply)
    return StageLayers(make_conv, make_context)


def _body_norm(cfg: Config, legacy_key: str, *, on_rois: bool = False) -> NormFactory:
    """Return the body's norm. maskrcnn-benchmark chooses it by a class name, like `StemWithGN`."""
    legacy_name = "GN" if cfg.MODEL.RESNETS[legacy_key].endswith("WithGN") else "FrozenBN"
    return build_norm(cfg, "RESNETS", legacy_name, on_rois=on_rois)
