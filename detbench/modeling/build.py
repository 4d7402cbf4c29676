"""Builds a detector from a config. No module of the model reads the config itself."""

from functools import partial

import torch
from torch import nn
from yacs.config import CfgNode

from detbench.modeling.backbone.context import GlobalContext
from detbench.modeling.backbone.fpn import FPN, Backbone
from detbench.modeling.backbone.resnet import ResNet
from detbench.modeling.detector import GeneralizedRCNN
from detbench.modeling.filter import DetectionFilter
from detbench.modeling.matcher import Matcher
from detbench.modeling.normalize import Normalize
from detbench.modeling.pooler import Pooler
from detbench.modeling.roi_heads.box import (
    BoxHead,
    BoxPredictor,
    ConvsThenLinear,
    TwoLinear,
)
from detbench.modeling.roi_heads.heads import RoIHeads
from detbench.modeling.roi_heads.mask import MaskHead, MaskPredictor, MaskTower
from detbench.modeling.rpn.anchors import AnchorGenerator
from detbench.modeling.rpn.head import RPNHead
from detbench.modeling.rpn.rpn import RPN
from detbench.modeling.rpn.selector import ProposalSelector
from detbench.modeling.sampler import Sampler
from detbench.norms.registry import NORM_FUNC, NormFactory
from detbench.ops.boxes import BoxCoder
from detbench.ops.geometry import GEOMETRIES, Geometry
from detbench.ops.roi_align import Pooling


def build_detector(cfg: CfgNode) -> GeneralizedRCNN:
    """Build on the CPU, with weights drawn from `SEED` and the caller's generator untouched."""
    geometry = GEOMETRIES[cfg.MODEL.GEOMETRY]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(cfg.SEED)
        parts = build_backbone(cfg), build_rpn(cfg, geometry), build_roi_heads(cfg, geometry)
    heads = cfg.MODEL.ROI_HEADS
    keep = DetectionFilter(heads.SCORE_THRESH, heads.NMS, heads.DETECTIONS_PER_IMG)
    model = GeneralizedRCNN(build_normalize(cfg), *parts, keep, geometry)
    return model.to(memory_format=torch.channels_last)


def build_normalize(cfg: CfgNode) -> Normalize:
    return Normalize(cfg.INPUT.PIXEL_MEAN, cfg.INPUT.PIXEL_STD, bgr255=cfg.INPUT.TO_BGR255)


def build_norm(cfg: CfgNode, section: str, legacy_name: str) -> NormFactory:
    """Return the factory that `MODEL.<section>.NORM_FUNC` names or, if unset, the legacy keys."""
    name = cfg.MODEL[section].NORM_FUNC or legacy_name
    if name == "ApexSyncBN" and section.startswith("ROI_"):
        name = "SyncBN"  # apex's kernels do not guard against a rank without RoIs.
    factory = NORM_FUNC.lookup(name, key=f"MODEL.{section}.NORM_FUNC")
    batch, group = cfg.MODEL.BATCH_NORM, cfg.MODEL.GROUP_NORM
    if name == "FrozenBN":
        return partial(factory, eps=batch.EPSILON)
    if name == "ApexSyncBN":
        factory = partial(factory, on_gpu=cfg.MODEL.DEVICE != "cpu" and torch.cuda.is_available())
    if name in ("BN", "SyncBN", "ApexSyncBN"):
        return partial(factory, eps=batch.EPSILON, momentum=batch.MOMENTUM)
    if name in ("GroupNorm", "GN"):
        split = {"groups": group.NUM_GROUPS, "channels_per_group": group.DIM_PER_GP}
        return partial(factory, eps=group.EPSILON, **split)
    return factory


def build_optional_norm(cfg: CfgNode, section: str) -> NormFactory | None:
    node = cfg.MODEL[section]
    return build_norm(cfg, section, "GN") if node.NORM_FUNC or node.USE_GN else None


def build_backbone(cfg: CfgNode) -> Backbone:
    node = cfg.MODEL.RESNETS
    stem_norm, norm = (
        build_norm(cfg, "RESNETS", "GN" if legacy.endswith("WithGN") else "FrozenBN")
        for legacy in (node.STEM_FUNC, node.TRANS_FUNC)
    )
    multiply = node.CONTEXT_FUSION == "multiply"
    context = partial(GlobalContext, ratio=node.CONTEXT_RATIO, multiply=multiply)
    body = ResNet(
        int(cfg.MODEL.BACKBONE.CONV_BODY.split("-")[1]),
        stem_channels=node.STEM_OUT_CHANNELS,
        res2_channels=node.RES2_OUT_CHANNELS,
        groups=node.NUM_GROUPS,
        width_per_group=node.WIDTH_PER_GROUP,
        stride_in_1x1=node.STRIDE_IN_1X1,
        stem_norm=stem_norm,
        norm=norm,
        frozen_parts=cfg.MODEL.BACKBONE.FREEZE_CONV_BODY_AT,
        contexts=[context if wanted else None for wanted in node.STAGE_WITH_CONTEXT],
    )
    fpn = FPN(
        body.out_channels,
        node.BACKBONE_OUT_CHANNELS,
        norm=build_optional_norm(cfg, "FPN"),
        relu=cfg.MODEL.FPN.USE_RELU,
    )
    return Backbone(body, fpn)


def build_anchors(cfg: CfgNode) -> AnchorGenerator:
    node = cfg.MODEL.RPN
    sizes = [size if isinstance(size, tuple) else (size,) for size in node.ANCHOR_SIZES]
    geometry = GEOMETRIES[cfg.MODEL.GEOMETRY]
    return AnchorGenerator(node.ANCHOR_STRIDE, sizes, node.ASPECT_RATIOS, geometry)


def build_rpn(cfg: CfgNode, geometry: Geometry) -> RPN:
    node, anchors = cfg.MODEL.RPN, build_anchors(cfg)
    select_train, select_test = (
        ProposalSelector(
            before_nms=node[f"PRE_NMS_TOP_N_{phase}"],
            after_nms=node[f"POST_NMS_TOP_N_{phase}"],
            total=node[f"FPN_POST_NMS_TOP_N_{phase}"],
            per_batch=node.FPN_POST_NMS_PER_BATCH and phase == "TRAIN",
            nms_threshold=node.NMS_THRESH,
            min_size=node.MIN_SIZE,
            geometry=geometry,
        )
        for phase in ("TRAIN", "TEST")
    )
    return RPN(
        anchors,
        RPNHead(cfg.MODEL.RESNETS.BACKBONE_OUT_CHANNELS, anchors.per_cell),
        matcher=Matcher(node.FG_IOU_THRESHOLD, node.BG_IOU_THRESHOLD, keep_best=True),
        sampler=Sampler(node.BATCH_SIZE_PER_IMAGE, node.POSITIVE_FRACTION),
        straddle=node.STRADDLE_THRESH,
        select_train=select_train,
        select_test=select_test,
    )


def build_roi_heads(cfg: CfgNode, geometry: Geometry) -> RoIHeads:
    node = cfg.MODEL.ROI_HEADS
    return RoIHeads(
        build_box_head(cfg, geometry),
        build_mask_head(cfg, geometry) if cfg.MODEL.MASK_ON else None,
        matcher=Matcher(node.FG_IOU_THRESHOLD, node.BG_IOU_THRESHOLD),
        sampler=Sampler(node.BATCH_SIZE_PER_IMAGE, node.POSITIVE_FRACTION),
    )


def build_pooler(head: CfgNode, geometry: Geometry) -> Pooler:
    grid = head.POOLER_RESOLUTION, head.POOLER_SAMPLING_RATIO
    return Pooler(Pooling(head.POOLER_SCALES, *grid, geometry.aligned), geometry)


def build_box_head(cfg: CfgNode, geometry: Geometry) -> BoxHead:
    node, heads = cfg.MODEL.ROI_BOX_HEAD, cfg.MODEL.ROI_HEADS
    pooled = cfg.MODEL.RESNETS.BACKBONE_OUT_CHANNELS, node.POOLER_RESOLUTION
    width, norm = node.MLP_HEAD_DIM, build_optional_norm(cfg, "ROI_BOX_HEAD")
    extractor: nn.Module
    if node.FEATURE_EXTRACTOR == "FPN2MLPFeatureExtractor":
        extractor = TwoLinear(*pooled, width=width, norm=norm)
    else:
        extractor = ConvsThenLinear(
            *pooled,
            convs=node.NUM_STACKED_CONVS,
            channels=node.CONV_HEAD_DIM,
            dilation=node.DILATION,
            width=width,
            norm=norm,
        )
    return BoxHead(
        build_pooler(node, geometry),
        extractor,
        BoxPredictor(width, node.NUM_CLASSES, class_agnostic=cfg.MODEL.CLS_AGNOSTIC_BBOX_REG),
        coder=BoxCoder(heads.BBOX_REG_WEIGHTS),
        beta=node.SMOOTH_L1_BETA,
    )


def build_mask_head(cfg: CfgNode, geometry: Geometry) -> MaskHead:
    node = cfg.MODEL.ROI_MASK_HEAD
    widths = (cfg.MODEL.RESNETS.BACKBONE_OUT_CHANNELS, *node.CONV_LAYERS)
    upsample = node.PREDICTOR == "MaskRCNNC4Predictor"
    return MaskHead(
        build_pooler(node, geometry),
        MaskTower(widths, dilation=node.DILATION, norm=build_optional_norm(cfg, "ROI_MASK_HEAD")),
        MaskPredictor(widths[-1], cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES, upsample=upsample),
    )
