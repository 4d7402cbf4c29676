# ApexSyncBN in the backbone. MSRA's folded weights are recalibrated before the first step.
_BASE_: ../e2e_mask_rcnn_R_50_FPN_1x.yaml
MODEL:
  RESNETS:
    NORM_FUNC: ApexSyncBN
SOLVER:
  EARLY_TEST: 1000 # AP near 0 here saves waiting for the end.
