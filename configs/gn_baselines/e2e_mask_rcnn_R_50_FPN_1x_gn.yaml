# GroupNorm everywhere, from a backbone that was trained with it.
_BASE_: ../e2e_mask_rcnn_R_50_FPN_1x.yaml
MODEL:
  WEIGHT: catalog://ImageNetPretrained/MSRA/R-50-GN
  RESNETS: {STEM_FUNC: StemWithGN, TRANS_FUNC: BottleneckWithGN, STRIDE_IN_1X1: False}
  FPN: {USE_GN: True}
  ROI_BOX_HEAD: {USE_GN: True}
  ROI_MASK_HEAD: {USE_GN: True}
