_BASE_: [base/rcnn_fpn.yaml, base/coco_1x.yaml]
MODEL:
  WEIGHT: catalog://ImageNetPretrained/MSRA/R-50
