# GCNet: a global context block in every bottleneck of C3 to C5, and SyncBN in the backbone.
_BASE_: norms/e2e_mask_rcnn_R_50_FPN_1x_syncbn_torchvision.yaml
MODEL:
  RESNETS:
    STAGE_WITH_CONTEXT: [False, True, True, True]
    CONTEXT_RATIO: 0.0625
