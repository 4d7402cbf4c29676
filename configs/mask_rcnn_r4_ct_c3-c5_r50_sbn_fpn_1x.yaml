_BASE_: mask_rcnn_r16_ct_c3-c5_r50_sbn_fpn_1x.yaml
MODEL:
  RESNETS:
    CONTEXT_RATIO: 0.25
