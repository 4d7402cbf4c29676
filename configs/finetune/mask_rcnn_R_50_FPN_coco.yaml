# Fine-tunes torchvision's COCO Mask R-CNN on a GPU. Classes that COCO names keep what they learnt.
# Add DATASETS.TRAIN and, if you have one, DATASETS.TEST.
_BASE_: ../base/rcnn_fpn.yaml
OUTPUT_DIR: runs/finetune
MODEL:
  WEIGHT: torchvision://maskrcnn_resnet50_fpn
  MASK_ON: True
  RPN:
    STRADDLE_THRESH: -1
  ROI_BOX_HEAD:
    SMOOTH_L1_BETA: 0.111
INPUT:
  MIN_SIZE_TRAIN: [640, 720, 800]
DATASETS:
  VAL_FRACTION: 0.2 # where there is no DATASETS.TEST
SOLVER:
  IMS_PER_BATCH: 4
  MAX_EPOCHS: 12
  BASE_LR: 0.005
  LR_DECAY: cosine
  WARMUP_ITERS: 50
  WARMUP_FACTOR: 0.001
  WEIGHT_DECAY: 0.0001
  TEST_PERIOD: 500
