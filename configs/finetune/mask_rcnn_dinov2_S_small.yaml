_BASE_: mask_rcnn_R_18_FPN_small.yaml
OUTPUT_DIR: runs/dinov2_small
MODEL:
  WEIGHT: hf://facebook/dinov2-small
  CLS_AGNOSTIC_BBOX_REG: True
  BACKBONE:
    CONV_BODY: timm/vit_small_patch14_dinov2-FPN
    FREEZE_CONV_BODY_AT: 5
  FPN:
    NORM_FUNC: GN
  ROI_BOX_HEAD:
    MLP_HEAD_DIM: 256
    CASCADE_IOUS: [0.6, 0.7]
SOLVER:
  OPTIMIZER: muon
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.05
