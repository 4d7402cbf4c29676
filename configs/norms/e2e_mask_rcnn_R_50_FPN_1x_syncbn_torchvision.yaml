# torchvision's weights have their statistics, and bring their own preprocessing and stride.
_BASE_: ../e2e_mask_rcnn_R_50_FPN_1x.yaml
MODEL:
  WEIGHT: torchvision://resnet50
  RESNETS:
    NORM_FUNC: SyncBN
SOLVER:
  EARLY_TEST: 1000 # AP near 0 here saves waiting for the end.
