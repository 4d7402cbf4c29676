# The lean heads on a frozen body. It names no body, weights or data. docs/models.md has the parts.
MODEL:
  MASK_ON: True
  GEOMETRY: aligned
  BACKBONE:
    FREEZE_CONV_BODY_AT: 5 # all of it, so that its features can be stored
  RESNETS:
    BACKBONE_OUT_CHANNELS: 96
  FPN:
    NECK: lean
    NORM_FUNC: GN
  GROUP_NORM:
    NUM_GROUPS: 8
  RPN:
    USE_FPN: True
    RPN_HEAD: AnchorFreeHead
    NMS_THRESH: 0.8
    FPN_POST_NMS_TOP_N_TRAIN: 100 # The heads take the best of them; see the batch size below.
  ROI_HEADS:
    FOLLOW_CROWDING: True
    BATCH_SIZE_PER_IMAGE: 96 # 64 proposals, and 32 shaken true boxes
    NMS: 0.6
  ROI_BOX_HEAD:
    FEATURE_EXTRACTOR: LeanBoxHead
    CASCADE_IOUS: [0.5]
    POOLER_SCALES: [0.125]
    POOLER_RESOLUTION: 7
    POOLER_SAMPLING_RATIO: 2
    MLP_HEAD_DIM: 192
  ROI_MASK_HEAD:
    HEAD: LeanMaskHead
    POOLER_SCALES: [0.125]
    POOLER_SAMPLING_RATIO: 1
    CONV_LAYERS: [48, 48, 48, 48]
    RESOLUTION: 28
INPUT:
  FLIP_FROM_EPOCHS: 16 # Below that, further steps gain more than a second pass of the body.
DATASETS:
  VAL_FRACTION: 0.2 # where there is no DATASETS.TEST
DATALOADER:
  SIZE_DIVISIBILITY: 32
SOLVER:
  IMS_PER_BATCH: 2
  OPTIMIZER: muon
  BASE_LR: 0.003
  LR_DECAY: cosine
  WARMUP_ITERS: 20
  WARMUP_FACTOR: 0.001
  CLIP_GRAD_NORM: 5
  WEIGHT_DECAY: 0.05
  CHECKPOINT_PERIOD: 200
  KEEP_CHECKPOINTS: 2
