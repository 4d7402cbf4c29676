"""Builds a backbone from a config."""

import re
from functools import partial
from typing import Any

from torch import nn

from detbench.config.node import Config
from detbench.errors import InputError, suggest
from detbench.modeling.backbone.base import Backbone
from detbench.modeling.backbone.context import GlobalContext
from detbench.modeling.backbone.deformable import DeformableConv
from detbench.modeling.backbone.fpn import FPN, P6P7
from detbench.modeling.backbone.resnet import BLOCKS_PER_STAGE, Layout, Res5, ResNet
from detbench.modeling.layers import conv
from detbench.norms.build import build_norm, build_optional_norm
from detbench.norms.registry import NormFactory
from detbench.registry import BACKBONES

STRIDES: dict[str, tuple[int, ...]] = {"FPN": (4, 8, 16, 32, 64), "C4": (16,), "C5": (32,)}
STRIDES["FPN-RETINANET"] = (8, 16, 32, 64, 128)
RESNETS = [f"R-{depth}" for depth in BLOCKS_PER_STAGE]


def split_body(name: str) -> tuple[str, str]:
    """Split `R-50-FPN` into the network and what is taken from it."""
    match, networks = re.fullmatch(f"(.+?)-({'|'.join(STRIDES)})", name), [*RESNETS, *BACKBONES]
    if match and (match[1] in RESNETS or (match[1] in BACKBONES and "FPN" in match[2])):
        return match[1], match[2]
    near = suggest(name, (f"{network}-{neck}" for network in networks for neck in STRIDES))
    raise InputError(
        f"MODEL.BACKBONE.CONV_BODY is {name!r}, but detbench has no such body.{near} Join one of "
        f"{', '.join(networks)} with one of -{', -'.join(STRIDES)}. A backbone from PLUGINS needs "
        "an FPN."
    )


def build_backbone(cfg: Config) -> Backbone:
    network, neck = split_body(cfg.MODEL.BACKBONE.CONV_BODY)
    channels = cfg.MODEL.RESNETS.BACKBONE_OUT_CHANNELS
    if network in RESNETS:
        body: nn.Module = _build_resnet(cfg, stages=3 if neck == "C4" else 4)
    else:
        body = BACKBONES[network](cfg, _norm(cfg, "TRANS_FUNC"))
    widths: Any = getattr(body, "out_channels", None)
    if "FPN" not in neck:
        return Backbone(body, None, widths, widths[-1])
    if not isinstance(widths, list | tuple) or len(widths) != 4:
        raise InputError(
            f"The backbone {network} needs `out_channels`: its widths at strides 4, 8, 16 and 32."
        )
    from_c5 = cfg.MODEL.RETINANET.USE_C5
    top = P6P7(widths[-1], channels, from_c5=from_c5) if "RETINA" in neck else None
    norm, relu = build_optional_norm(cfg, "FPN"), cfg.MODEL.FPN.USE_RELU
    fpn = FPN(list(widths), channels, norm=norm, relu=relu, top=top)
    return Backbone(body, fpn, list(widths), channels)


def build_res5(cfg: Config) -> Res5:
    norm = _norm(cfg, "TRANS_FUNC", on_rois=True)
    return Res5(_layout(cfg), norm, dilation=cfg.MODEL.RESNETS.RES5_DILATION)


def _build_resnet(cfg: Config, *, stages: int) -> ResNet:
    node = cfg.MODEL.RESNETS
    multiply = node.CONTEXT_FUSION == "multiply"
    context = partial(GlobalContext, ratio=node.CONTEXT_RATIO, multiply=multiply)
    gated = node.WITH_MODULATED_DCN
    deformable = partial(DeformableConv, fields=node.DEFORMABLE_GROUPS, gated=gated)
    wanted = zip(node.STAGE_WITH_DCN, node.STAGE_WITH_CONTEXT, strict=True)
    return ResNet(
        _layout(cfg),
        [(deformable if dcn else conv, context if gc else None) for dcn, gc in wanted][:stages],
        stem_norm=_norm(cfg, "STEM_FUNC"),
        norm=_norm(cfg, "TRANS_FUNC"),
        frozen_parts=cfg.MODEL.BACKBONE.FREEZE_CONV_BODY_AT,
    )


def _layout(cfg: Config) -> Layout:
    node, depth = cfg.MODEL.RESNETS, int(cfg.MODEL.BACKBONE.CONV_BODY.split("-")[1])
    widths = node.STEM_OUT_CHANNELS, node.RES2_OUT_CHANNELS
    return Layout(depth, *widths, node.NUM_GROUPS, node.WIDTH_PER_GROUP)


def _norm(cfg: Config, legacy_key: str, *, on_rois: bool = False) -> NormFactory:
    legacy = "GN" if cfg.MODEL.RESNETS[legacy_key].endswith("WithGN") else "FrozenBN"
    return build_norm(cfg, "RESNETS", legacy, on_rois=on_rois)
