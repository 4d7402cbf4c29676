"""Builds a detector from a config. No module of the model reads the config itself."""

import torch

from detbench.config.node import Config
from detbench.modeling.backbone.build import build_backbone
from detbench.modeling.backbone.resnet import place_strides
from detbench.modeling.detector import GeneralizedRCNN
from detbench.modeling.matcher import Matcher
from detbench.modeling.normalize import Normalize
from detbench.modeling.postprocessor import PostProcessor
from detbench.modeling.roi_heads.build import build_roi_heads
from detbench.modeling.rpn.anchors import AnchorGenerator
from detbench.modeling.rpn.head import RPNHead
from detbench.modeling.rpn.retinanet import RetinaHead, RetinaNet
from detbench.modeling.rpn.rpn import RPN
from detbench.modeling.rpn.selector import ProposalSelector
from detbench.modeling.sampler import Sampler
from detbench.ops.geometry import GEOMETRIES


def build_detector(cfg: Config) -> GeneralizedRCNN:
    """Build on the CPU, with weights drawn from `SEED` and the caller's generator untouched."""
    node, geometry, heads = cfg.MODEL, GEOMETRIES[cfg.MODEL.GEOMETRY], None
    rpn: RPN | RetinaNet
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(cfg.SEED)
        backbone = build_backbone(cfg)
        if node.RETINANET_ON:
            rpn = build_retinanet(cfg, backbone.channels)
            limits = node.RETINANET.INFERENCE_TH, node.RETINANET.NMS_TH, cfg.TEST.DETECTIONS_PER_IMG
        else:
            rpn = build_rpn(cfg, backbone.channels)
            limits = 0, 0, rpn.select_test.total
            if not node.RPN_ONLY:
                heads, own = build_roi_heads(cfg, backbone.channels), node.ROI_HEADS
                limits = own.SCORE_THRESH, own.NMS, own.DETECTIONS_PER_IMG
    postprocessor = PostProcessor(*limits, geometry)
    model = GeneralizedRCNN(build_normalize(cfg), backbone, rpn, heads, postprocessor, geometry)
    place_strides(model, in_1x1=node.RESNETS.STRIDE_IN_1X1)
    return model.to(memory_format=torch.channels_last)


def build_normalize(cfg: Config) -> Normalize:
    return Normalize(cfg.INPUT.PIXEL_MEAN, cfg.INPUT.PIXEL_STD, bgr255=cfg.INPUT.TO_BGR255)


def build_anchors(cfg: Config) -> AnchorGenerator:
    if cfg.MODEL.RETINANET_ON:
        node = cfg.MODEL.RETINANET
        steps = [node.OCTAVE ** (i / node.SCALES_PER_OCTAVE) for i in range(node.SCALES_PER_OCTAVE)]
        sizes = [tuple(size * step for step in steps) for size in node.ANCHOR_SIZES]
        strides = node.ANCHOR_STRIDES
    else:
        node, strides = cfg.MODEL.RPN, cfg.MODEL.RPN.ANCHOR_STRIDE
        sizes = [size if isinstance(size, tuple) else (size,) for size in node.ANCHOR_SIZES]
        sizes = sizes if node.USE_FPN else [sum(sizes, ())]
    return AnchorGenerator(strides, sizes, node.ASPECT_RATIOS, GEOMETRIES[cfg.MODEL.GEOMETRY])


def build_rpn(cfg: Config, channels: int) -> RPN:
    node, anchors = cfg.MODEL.RPN, build_anchors(cfg)
    select_train, select_test = (
        ProposalSelector(
            before_nms=node[f"PRE_NMS_TOP_N_{phase}"],
            after_nms=node[f"POST_NMS_TOP_N_{phase}"],
            total=node[f"{'FPN_' * node.USE_FPN}POST_NMS_TOP_N_{phase}"],
            per_batch=node.USE_FPN and node.FPN_POST_NMS_PER_BATCH and phase == "TRAIN",
            nms_threshold=node.NMS_THRESH,
            min_size=node.MIN_SIZE,
            geometry=anchors.geometry,
        )
        for phase in ("TRAIN", "TEST")
    )
    return RPN(
        anchors,
        RPNHead(channels, anchors.per_cell),
        matcher=Matcher(node.FG_IOU_THRESHOLD, node.BG_IOU_THRESHOLD, keep_best=True),
        sampler=Sampler(node.BATCH_SIZE_PER_IMAGE, node.POSITIVE_FRACTION),
        straddle=node.STRADDLE_THRESH,
        select_train=select_train,
        select_test=select_test,
    )


def build_retinanet(cfg: Config, channels: int) -> RetinaNet:
    node, anchors = cfg.MODEL.RETINANET, build_anchors(cfg)
    outputs = anchors.per_cell, node.NUM_CLASSES - 1
    return RetinaNet(
        anchors,
        RetinaHead(channels, *outputs, convs=node.NUM_CONVS, prior=node.PRIOR_PROB),
        matcher=Matcher(node.FG_IOU_THRESHOLD, node.BG_IOU_THRESHOLD, keep_best=True),
        focus=(node.LOSS_ALPHA, node.LOSS_GAMMA),
        beta=node.BBOX_REG_BETA,
        box_divisor=node.BBOX_REG_WEIGHT,
        per_level=node.PRE_NMS_TOP_N,
    )
