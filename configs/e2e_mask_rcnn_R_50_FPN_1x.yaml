_BASE_: e2e_faster_rcnn_R_50_FPN_1x.yaml
MODEL:
  MASK_ON: True
