"""Builds the RoI heads from a config. `channels` is the width of the features that they pool."""

from typing import Any

from torch import nn
from yacs.config import CfgNode

from detbench.config.node import Config
from detbench.modeling.backbone.build import build_res5
from detbench.modeling.layers import Tower
from detbench.modeling.matcher import Matcher
from detbench.modeling.pooler import Pooler
from detbench.modeling.roi_heads.box import BoxHead, BoxPredictor, ConvsThenLinear, TwoLinear
from detbench.modeling.roi_heads.heads import RoIHeads
from detbench.modeling.roi_heads.keypoint import KeypointHead, KeypointPredictor
from detbench.modeling.roi_heads.mask import MaskHead, MaskPredictor
from detbench.modeling.sampler import Sampler
from detbench.norms.build import build_optional_norm
from detbench.ops.boxes import BoxCoder
from detbench.ops.geometry import GEOMETRIES
from detbench.ops.roi_align import Pooling
from detbench.registry import ROI_HEADS


def build_roi_heads(cfg: Config, channels: int) -> RoIHeads:
    node, box, key = cfg.MODEL.ROI_HEADS, _box_head(cfg, channels), "MODEL.ROI_HEADS.PLUGIN_HEADS"
    return RoIHeads(
        box,
        _mask_head(cfg, channels, box) if cfg.MODEL.MASK_ON else None,
        _keypoint_head(cfg, channels) if cfg.MODEL.KEYPOINT_ON else None,
        {name: ROI_HEADS.lookup(name, key=key)(cfg, channels) for name in node.PLUGIN_HEADS},
        matcher=Matcher(node.FG_IOU_THRESHOLD, node.BG_IOU_THRESHOLD),
        sampler=Sampler(node.BATCH_SIZE_PER_IMAGE, node.POSITIVE_FRACTION),
        fields=cfg.DATASETS.OBJECT_FIELDS,
    )


def _pooler(cfg: Config, head: CfgNode) -> Pooler:
    geometry = GEOMETRIES[cfg.MODEL.GEOMETRY]
    grid = head.POOLER_RESOLUTION, head.POOLER_SAMPLING_RATIO
    return Pooler(Pooling(head.POOLER_SCALES, *grid, geometry.aligned), geometry)


def _box_head(cfg: Config, channels: int) -> BoxHead:
    node, extractor = cfg.MODEL.ROI_BOX_HEAD, nn.Module()
    size, width = node.POOLER_RESOLUTION, node.MLP_HEAD_DIM
    norm = build_optional_norm(cfg, "ROI_BOX_HEAD")
    if node.FEATURE_EXTRACTOR == "ResNet50Conv5ROIFeatureExtractor":
        extractor = build_res5(cfg)
        width = extractor.out_channels
    elif node.FEATURE_EXTRACTOR == "FPN2MLPFeatureExtractor":
        extractor = TwoLinear(channels, size, width=width, norm=norm)
    else:
        tower = {"convs": node.NUM_STACKED_CONVS, "channels": node.CONV_HEAD_DIM}
        tower["dilation"] = node.DILATION
        extractor = ConvsThenLinear(channels, size, **tower, width=width, norm=norm)
    return BoxHead(
        _pooler(cfg, node),
        extractor,
        BoxPredictor(width, node.NUM_CLASSES, class_agnostic=cfg.MODEL.CLS_AGNOSTIC_BBOX_REG),
        coder=BoxCoder(cfg.MODEL.ROI_HEADS.BBOX_REG_WEIGHTS),
        beta=node.SMOOTH_L1_BETA,
    )


def _mask_head(cfg: Config, channels: int, box: BoxHead) -> MaskHead:
    node = cfg.MODEL.ROI_MASK_HEAD
    pooler, norm = _pooler(cfg, node), build_optional_norm(cfg, "ROI_MASK_HEAD")
    extractor: Any
    if node.SHARE_BOX_FEATURE_EXTRACTOR:
        pooler, extractor = box.pooler, box.feature_extractor
    elif node.FEATURE_EXTRACTOR == "ResNet50Conv5ROIFeatureExtractor":
        extractor = build_res5(cfg)
    else:
        extractor = Tower("mask_fcn", (channels, *node.CONV_LAYERS), node.DILATION, norm)
    upsampled = node.CONV_LAYERS[-1] if node.PREDICTOR == "MaskRCNNC4Predictor" else None
    classes = cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES
    predictor = MaskPredictor(extractor.out_channels, classes, upsampled=upsampled)
    return MaskHead(pooler, extractor, predictor)


def _keypoint_head(cfg: Config, channels: int) -> KeypointHead:
    node = cfg.MODEL.ROI_KEYPOINT_HEAD
    tower = Tower("conv_fcn", (channels, *node.CONV_LAYERS), 1, None)
    predictor = KeypointPredictor(tower.out_channels, node.NUM_CLASSES)
    return KeypointHead(_pooler(cfg, node), tower, predictor)
