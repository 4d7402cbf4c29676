# The demo's narrow Faster R-CNN with an embedding head, for the figures that figures.py draws.
_BASE_: demo/shapes.yaml
PLUGINS: reid.py
OUTPUT_DIR: runs/person_search
DATASETS:
  TRAIN: runs/figures/train.json
  TEST: runs/figures/gallery.json
  OBJECT_FIELDS: identity
MODEL:
  MASK_ON: False
  RESNETS: {NORM_FUNC: SyncBN}
  FPN: {NORM_FUNC: SyncBN}
  RPN: {ANCHOR_SIZES: [30, 36, 48, 64, 96], ASPECT_RATIOS: 2.0}
  ROI_HEADS: {PLUGIN_HEADS: reid, BATCH_SIZE_PER_IMAGE: 24, POSITIVE_FRACTION: 0.5}
  ROI_BOX_HEAD: {MLP_HEAD_DIM: 64}
  REID: {DIM: 32, IDENTITIES: 30, QUEUE: 16, SCALE: 5}
INPUT: {MIN_SIZE_TRAIN: 64, MIN_SIZE_TEST: 64}
SOLVER: {IMS_PER_BATCH: 4, MAX_ITER: 300, WARMUP_ITERS: 20, CLIP_GRAD_NORM: 5}
