# torchvision's weights have their statistics, and bring their own preprocessing and stride.
_BASE_: ../e2e_mask_rcnn_R_50_FPN_1x.yaml
MODEL:
  WEIGHT: torchvision://resnet50
  RESNETS:
    NORM_FUNC: SyncBN
