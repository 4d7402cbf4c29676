"""Records what detectron2 detects with seeded weights, into tests/imported/."""

import json
import sys
from pathlib import Path

import detectron2
import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.modeling import build_model
from pycocotools import mask as coco_mask

sys.path.append(str(Path(__file__).parents[1]))
from seeded import seeded_image, seeded_state

CASES = {
    "mask_r50": "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
    "faster_r101": "COCO-Detection/faster_rcnn_R_101_FPN_3x.yaml",
}

for name, recipe in CASES.items():
    cfg = model_zoo.get_config(recipe)
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.ROI_HEADS.NUM_CLASSES", 5])
    cfg.merge_from_list(["MODEL.RPN.POST_NMS_TOPK_TEST", 30, "TEST.DETECTIONS_PER_IMAGE", 35])
    model = build_model(cfg).eval()
    shapes = {key: list(x.shape) for key, x in model.state_dict().items()}
    model.load_state_dict(seeded_state(shapes, pixel_scale=60))
    with torch.no_grad():
        bgr = torch.from_numpy(seeded_image()[..., ::-1].copy()).permute(2, 0, 1)
        found = model([{"image": bgr}])[0]["instances"]
    record = {"version": detectron2.__version__, "recipe": recipe, "shapes": shapes}
    record |= {"boxes": found.pred_boxes.tensor.tolist(), "scores": found.scores.tolist()}
    record["labels"] = (found.pred_classes + 1).tolist()
    if found.has("pred_masks"):
        masks = (coco_mask.encode(np.asfortranarray(x, np.uint8)) for x in found.pred_masks.numpy())
        record["masks"] = [x | {"counts": x["counts"].decode()} for x in masks]
    (Path(__file__).parents[2] / "imported" / f"detectron2_{name}.json").write_text(
        json.dumps(record)
    )
