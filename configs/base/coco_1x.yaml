# COCO's "1x" schedule: about 12 epochs at 16 images a step.
# The 2017 splits hold the same images as 2014's train + valminusminival, and minival.
DATASETS:
  TRAIN: coco_2017_train
  TEST: coco_2017_val
SOLVER:
  REFERENCE_BATCH_SIZE: 16
  BASE_LR: 0.02
  MAX_ITER: 90000
  STEPS: [60000, 80000]
  WEIGHT_DECAY: 0.0001
