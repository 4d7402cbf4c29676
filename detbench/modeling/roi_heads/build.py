"""Builds the RoI heads from a config. `channels` is the width of the features that they pool."""

from yacs.config import CfgNode

from detbench.config.keys import RES5
from detbench.config.node import Config
from detbench.modeling.backbone.build import build_res5
from detbench.modeling.backbone.resnet import Res5
from detbench.modeling.matcher import Matcher
from detbench.modeling.pooler import Pooler
from detbench.modeling.roi_heads.box import BoxHead, BoxPredictor, ConvFCExtractor, TwoFCExtractor
from detbench.modeling.roi_heads.cascade import BoxStages
from detbench.modeling.roi_heads.heads import RoIHeads
from detbench.modeling.roi_heads.keypoint import KeypointHead, KeypointPredictor
from detbench.modeling.roi_heads.mask import MaskHead, MaskPredictor
from detbench.modeling.roi_heads.tower import Tower
from detbench.modeling.sampler import Sampler
from detbench.norms.build import build_optional_norm
from detbench.ops.boxes import BoxCoder
from detbench.ops.geometry import GEOMETRIES
from detbench.ops.roi_align import Pooling
from detbench.registry import ROI_HEADS


def build_roi_heads(cfg: Config, channels: int) -> RoIHeads:
    node = cfg.MODEL.ROI_HEADS
    box = _build_box_head(cfg, channels)
    mask = _build_mask_head(cfg, channels, box) if cfg.MODEL.MASK_ON else None
    keypoint = _build_keypoint_head(cfg, channels) if cfg.MODEL.KEYPOINT_ON else None
    plugins = {}
    for name in node.PLUGIN_HEADS:
        build_plugin = ROI_HEADS.lookup(name, key="MODEL.ROI_HEADS.PLUGIN_HEADS")
        plugins[name] = build_plugin(cfg, channels)
    return RoIHeads(
        box,
        mask,
        keypoint,
        plugins,
        matcher=Matcher(node.FG_IOU_THRESHOLD, node.BG_IOU_THRESHOLD),
        sampler=Sampler(node.BATCH_SIZE_PER_IMAGE, node.POSITIVE_FRACTION),
        fields=cfg.DATASETS.OBJECT_FIELDS,
        box_stages=_build_box_stages(cfg, channels),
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


def _build_box_stages(cfg: Config, channels: int) -> BoxStages | None:
    ious = cfg.MODEL.ROI_BOX_HEAD.CASCADE_IOUS
    heads = [_build_box_head(cfg, channels, stage=index + 2) for index in range(len(ious))]
    return BoxStages(heads, ious) if heads else None


def _build_box_head(cfg: Config, channels: int, *, stage: int = 1) -> BoxHead:
    """A cascade's later stages correct smaller errors, so their deltas are scaled up."""
    node = cfg.MODEL.ROI_BOX_HEAD
    extractor = _build_box_extractor(cfg, channels)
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


def _build_mask_head(cfg: Config, channels: int, box: BoxHead) -> MaskHead:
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
