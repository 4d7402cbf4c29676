# The defaults are this model's. It takes half the batch of the FPN recipes, for twice as long.
_BASE_: base/coco_1x.yaml
MODEL:
  WEIGHT: catalog://ImageNetPretrained/MSRA/R-50
  MASK_ON: True
SOLVER: {IMS_PER_BATCH: 8, REFERENCE_BATCH_SIZE: 8, BASE_LR: 0.01, MAX_ITER: 180000, STEPS: [120000, 160000]}
