# Fine-tunes torchvision's second COCO Mask R-CNN on a GPU. Its deeper RPN and heads, and their
# norms, follow from the weights. Classes that COCO names keep what they learnt.
# Add DATASETS.TRAIN and, if you have one, DATASETS.TEST.
_BASE_: mask_rcnn_R_50_FPN_coco.yaml
OUTPUT_DIR: runs/finetune_v2
MODEL:
  WEIGHT: torchvision://maskrcnn_resnet50_fpn_v2
  ROI_HEADS:
    FOLLOW_CROWDING: True
  ROI_BOX_HEAD:
    FEATURE_EXTRACTOR: FPNXconv1fcFeatureExtractor
SOLVER:
  MAX_EPOCHS: 12
  MAX_ITER_RANGE: [500, 90000]
