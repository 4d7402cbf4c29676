"""Builds the RoI heads from a config. `channels` is the width of the features that they pool."""

from torch import nn
from yacs.config import CfgNode

from detbench.config.keys import LEAN_BOX_HEAD, LEAN_MASK_HEAD, RES5
from detbench.config.node import Config
from detbench.modeling.backbone.base import Backbone
from detbench.modeling.backbone.build import build_res5
from detbench.modeling.backbone.resnet import Res5
from detbench.modeling.matcher import Matcher
from detbench.modeling.pooler import Pooler
from detbench.modeling.roi_heads.box import BoxHead, BoxPredictor, ConvFCExtractor, TwoFCExtractor
from detbench.modeling.roi_heads.cascade import BoxStages
from detbench.modeling.roi_heads.heads import RoIHeads
from detbench.modeling.roi_heads.keypoint import KeypointHead, KeypointPredictor
from detbench.modeling.roi_heads.lean_box import LeanBoxHead
from detbench.modeling.roi_heads.lean_heads import LeanRoIHeads
from detbench.modeling.roi_heads.lean_mask import LeanMaskHead
from detbench.modeling.roi_heads.mask import MaskHead, MaskPredictor
from detbench.modeling.roi_heads.tower import Tower
from detbench.modeling.sampler import Sampler
from detbench.norms.build import build_optional_norm
from detbench.ops.boxes import BoxCoder
from detbench.ops.geometry import GEOMETRIES
from detbench.ops.roi_align import Pooling
from detbench.registry import MASK_HEADS, ROI_HEADS


def build_roi_heads(cfg: Config, backbone: Backbone) -> RoIHeads:
    node = cfg.MODEL.ROI_HEADS
    channels = backbone.out_channels
    is_lean = cfg.MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR == LEAN_BOX_HEAD
    build_box_head = _build_lean_box_head if is_lean else _build_box_head
    box = build_box_head(cfg, backbone, stage=1)
    mask: nn.Module | None = None
    mask_pooler = None
    if cfg.MODEL.MASK_ON and (mask_name := cfg.MODEL.ROI_MASK_HEAD.HEAD):
        mask = MASK_HEADS.lookup(mask_name, key="MODEL.ROI_MASK_HEAD.HEAD")(cfg, channels)
        mask_pooler = _build_pooler(cfg, cfg.MODEL.ROI_MASK_HEAD)
    elif cfg.MODEL.MASK_ON:
        mask = _build_mask_head(cfg, channels, box)
    keypoint = _build_keypoint_head(cfg, channels) if cfg.MODEL.KEYPOINT_ON else None
    plugins = {}
    for name in node.PLUGIN_HEADS:
        build_plugin = ROI_HEADS.lookup(name, key="MODEL.ROI_HEADS.PLUGIN_HEADS")
        plugins[name] = build_plugin(cfg, channels)
    ious = cfg.MODEL.ROI_BOX_HEAD.CASCADE_IOUS
    later = [build_box_head(cfg, backbone, stage=index + 2) for index in range(len(ious))]
    return (LeanRoIHeads if is_lean else RoIHeads)(
        box,
        mask,
        keypoint,
        plugins,
        matcher=Matcher(node.FG_IOU_THRESHOLD, node.BG_IOU_THRESHOLD),
        sampler=Sampler(node.BATCH_SIZE_PER_IMAGE, node.POSITIVE_FRACTION),
        fields=cfg.DATASETS.OBJECT_FIELDS,
        box_stages=BoxStages(later, ious) if later else None,
        mask_pooler=mask_pooler,
    )


def _build_pooler(cfg: Config, head_node: CfgNode) -> Pooler:
    geometry = GEOMETRIES[cfg.MODEL.GEOMETRY]
    pooling = Pooling(
        scales=head_node.POOLER_SCALES,
        size=head_node.POOLER_RESOLUTION,
        ratio=head_node.POOLER_SAMPLING_RATIO,
        aligned=geometry.aligned,
    )
    return Pooler(pooling, geometry)


def _build_lean_box_head(cfg: Config, backbone: Backbone, *, stage: int) -> LeanBoxHead:
    node = cfg.MODEL.ROI_BOX_HEAD
    ious = (cfg.MODEL.ROI_HEADS.FG_IOU_THRESHOLD, *node.CASCADE_IOUS)
    return LeanBoxHead(
        _build_pooler(cfg, node),
        backbone.out_channels,
        backbone.body_spec.channels[-1],
        fc_dim=node.MLP_HEAD_DIM,
        num_classes=node.NUM_CLASSES,
        norm=build_optional_norm(cfg, "ROI_BOX_HEAD"),
        foreground_iou=ious[stage - 1],
    )


def _build_box_head(cfg: Config, backbone: Backbone, *, stage: int) -> BoxHead:
    """A cascade's later stages correct smaller errors, so their deltas are scaled up."""
    node = cfg.MODEL.ROI_BOX_HEAD
    extractor = _build_box_extractor(cfg, backbone.out_channels)
    predictor = BoxPredictor(
        extractor.out_channels, node.NUM_CLASSES, class_agnostic=cfg.MODEL.CLS_AGNOSTIC_BBOX_REG
    )
    return BoxHead(
        _build_pooler(cfg, node),
        extractor,
        predictor,
        coder=BoxCoder(tuple(stage * weight for weight in cfg.MODEL.ROI_HEADS.BBOX_REG_WEIGHTS)),
        smooth_l1_beta=node.SMOOTH_L1_BETA,
    )


def _build_box_extractor(cfg: Config, channels: int) -> Res5 | TwoFCExtractor | ConvFCExtractor:
    node = cfg.MODEL.ROI_BOX_HEAD
    norm = build_optional_norm(cfg, "ROI_BOX_HEAD")
    if node.FEATURE_EXTRACTOR == RES5:
        return build_res5(cfg)
    if node.FEATURE_EXTRACTOR == "FPN2MLPFeatureExtractor":
        return TwoFCExtractor(
            channels, resolution=node.POOLER_RESOLUTION, fc_dim=node.MLP_HEAD_DIM, norm=norm
        )
    return ConvFCExtractor(
        channels,
        resolution=node.POOLER_RESOLUTION,
        num_convs=node.NUM_STACKED_CONVS,
        conv_dim=node.CONV_HEAD_DIM,
        dilation=node.DILATION,
        fc_dim=node.MLP_HEAD_DIM,
        norm=norm,
    )


@MASK_HEADS.register(LEAN_MASK_HEAD)
def _build_lean_mask_head(cfg: Config, channels: int) -> LeanMaskHead:
    node = cfg.MODEL.ROI_MASK_HEAD
    return LeanMaskHead(
        channels,
        node.CONV_LAYERS,
        pooled_size=node.POOLER_RESOLUTION,
        mask_size=node.RESOLUTION,
        norm=build_optional_norm(cfg, "ROI_MASK_HEAD"),
    )


def _build_mask_head(cfg: Config, channels: int, box: BoxHead | LeanBoxHead) -> MaskHead:
    node = cfg.MODEL.ROI_MASK_HEAD
    pooler = _build_pooler(cfg, node)
    norm = build_optional_norm(cfg, "ROI_MASK_HEAD")
    extractor: Res5 | Tower
    if node.SHARE_BOX_FEATURE_EXTRACTOR:
        assert isinstance(box.feature_extractor, Res5)  # A config may share nothing else.
        pooler = box.pooler
        extractor = box.feature_extractor
    elif node.FEATURE_EXTRACTOR == RES5:
        extractor = build_res5(cfg)
    else:
        extractor = Tower("mask_fcn", channels, node.CONV_LAYERS, dilation=node.DILATION, norm=norm)
    deconv_channels = node.CONV_LAYERS[-1] if node.PREDICTOR == "MaskRCNNC4Predictor" else None
    num_classes = cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES
    predictor = MaskPredictor(extractor.out_channels, num_classes, deconv_channels=deconv_channels)
    return MaskHead(pooler, extractor, predictor)


def _build_keypoint_head(cfg: Config, channels: int) -> KeypointHead:
    node = cfg.MODEL.ROI_KEYPOINT_HEAD
    tower = Tower("conv_fcn", channels, node.CONV_LAYERS, dilation=1, norm=None)
    predictor = KeypointPredictor(tower.out_channels, num_keypoints=node.NUM_CLASSES)
    return KeypointHead(_build_pooler(cfg, node), tower, predictor)
