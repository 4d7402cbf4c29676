"""detectron2's Mask R-CNN, with its own loader, optimizer and evaluator."""

import re
import tempfile
from collections.abc import Iterator
from typing import Any

import detectron2
import numpy as np
import timing
import torch
from detectron2 import model_zoo
from detectron2.data import build_detection_test_loader, build_detection_train_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling import build_model
from detectron2.solver import build_optimizer
from detectron2.utils.events import EventStorage

NAMES = {
    r"body\.layer(\d)": lambda m: f"bottom_up.res{int(m[1]) + 1}",
    r"body\.stem": "bottom_up.stem",
    r"bn(\d)": r"conv\1.norm",
    r"downsample\.(\d)": lambda m: "shortcut" + ".norm" * int(m[1]),
    r"fpn\.fpn_(inner|layer)(\d)": lambda m: (
        f"fpn_{'lateral' if m[1] == 'inner' else 'output'}{int(m[2]) + 1}"
    ),
    r"rpn\.head\.cls_logits": "rpn.head.objectness_logits",
    r"rpn\.head\.bbox_pred": "rpn.head.anchor_deltas",
    r"rpn\.head": "proposal_generator.rpn_head",
    r"box\.feature_extractor\.fc(\d)": lambda m: f"box_head.fc{int(m[1]) - 5}",
    r"box\.predictor": "box_predictor",
    r"mask\.(feature_extractor|predictor)": "mask_head",
    "conv5_mask": "deconv",
    "mask_fcn_logits": "predictor",
}


def configure(ours: Any, job: Any) -> Any:
    model, rpn, unit = ours.MODEL, ours.MODEL.RPN, 1 if ours.INPUT.TO_BGR255 else 255
    settings = {
        "MODEL.DEVICE": timing.DEVICE,
        "MODEL.PIXEL_MEAN": [x * unit for x in ours.INPUT.PIXEL_MEAN],
        "MODEL.PIXEL_STD": [x * unit for x in ours.INPUT.PIXEL_STD],
        "MODEL.RESNETS.DEPTH": int(model.BACKBONE.CONV_BODY.split("-")[1]),
        "MODEL.RESNETS.RES2_OUT_CHANNELS": model.RESNETS.RES2_OUT_CHANNELS,
        "MODEL.RESNETS.STRIDE_IN_1X1": model.RESNETS.STRIDE_IN_1X1,
        "MODEL.FPN.OUT_CHANNELS": model.RESNETS.BACKBONE_OUT_CHANNELS,
        "MODEL.ANCHOR_GENERATOR.SIZES": [np.atleast_1d(x).tolist() for x in rpn.ANCHOR_SIZES],
        "MODEL.RPN.BATCH_SIZE_PER_IMAGE": rpn.BATCH_SIZE_PER_IMAGE,
        **{
            f"MODEL.RPN.PRE_NMS_TOPK_{x}": vars(rpn)[f"PRE_NMS_TOP_N_{x}"]
            for x in ("TRAIN", "TEST")
        },
        **{
            f"MODEL.RPN.POST_NMS_TOPK_{x}": vars(rpn)[f"FPN_POST_NMS_TOP_N_{x}"]
            for x in ("TRAIN", "TEST")
        },
        "MODEL.ROI_HEADS.NUM_CLASSES": model.ROI_BOX_HEAD.NUM_CLASSES - 1,
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": model.ROI_HEADS.BATCH_SIZE_PER_IMAGE,
        "MODEL.ROI_BOX_HEAD.FC_DIM": model.ROI_BOX_HEAD.MLP_HEAD_DIM,
        "MODEL.ROI_MASK_HEAD.CONV_DIM": model.ROI_MASK_HEAD.CONV_LAYERS[-1],
        **{f"MODEL.ROI_{x}_HEAD.POOLER_SAMPLING_RATIO": 2 for x in ("BOX", "MASK")},
        "INPUT.FORMAT": "BGR" if ours.INPUT.TO_BGR255 else "RGB",
        **{f"INPUT.{name}": x for name, x in vars(ours.INPUT).items() if "_SIZE_" in name},
        "DATASETS.TRAIN": ("train",),
        "DATALOADER.NUM_WORKERS": job.workers,
        "SOLVER.IMS_PER_BATCH": job.batch,
        "SOLVER.BASE_LR": 0.0,
    }
    cfg = model_zoo.get_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml")
    cfg.merge_from_list([x for pair in settings.items() for x in pair])
    return cfg


class Detectron2:
    version = f"detectron2 {detectron2.__version__}"

    def __init__(self, job: Any) -> None:
        tensors, ours = timing.load_checkpoint(job, by_size=True)
        for name, x in tensors.items():  # The background's score goes last; its box and mask go.
            drop = 4 if "predictor.bbox_pred" in name else int("mask_fcn_logits" in name)
            tensors[name] = x.roll(-1, 0) if "cls_score" in name else x[drop:]
        for pattern, theirs in NAMES.items():
            tensors = {re.sub(pattern, theirs, name): x for name, x in tensors.items()}
        for name in ("train", "test"):
            register_coco_instances(name, {}, getattr(job, name), "")
        self.cfg = configure(ours, job)
        self.model = build_model(self.cfg)
        self.model.load_state_dict(tensors)
        torch.backends.cuda.matmul.allow_tf32 = True
        self.model.to(memory_format=torch.channels_last)
        self.sgd = build_optimizer(self.cfg, self.model)
        self.autocast = torch.autocast(timing.DEVICE, torch.bfloat16, enabled="bf16" in job.setting)

    def batches(self) -> Iterator[Any]:
        for batch in build_detection_train_loader(self.cfg):
            yield [x | {k: x[k].to(timing.DEVICE) for k in ("image", "instances")} for x in batch]

    def step(self, batch: Any) -> None:
        self.sgd.zero_grad()
        with EventStorage(), self.autocast:
            loss = sum(self.model(batch).values())
        loss.backward()
        self.sgd.step()

    @torch.no_grad()
    def predict(self, image: np.ndarray) -> object:
        resize = ResizeShortestEdge(self.cfg.INPUT.MIN_SIZE_TEST, self.cfg.INPUT.MAX_SIZE_TEST)
        resized = resize.get_transform(image).apply_image(
            image if self.cfg.INPUT.FORMAT == "RGB" else image[..., ::-1]
        )
        given = {
            "image": torch.tensor(resized.copy()).permute(2, 0, 1),
            "height": len(image),
            "width": image.shape[1],
        }
        with self.autocast:
            return self.model.eval()([given])[0]["instances"].to("cpu")

    def evaluate(self) -> float:
        loader = build_detection_test_loader(self.cfg, "test")
        with tempfile.TemporaryDirectory() as folder, self.autocast:
            scorer = COCOEvaluator("test", output_dir=folder)
            return inference_on_dataset(self.model, loader, scorer)["segm"]["AP"] / 100


if __name__ == "__main__":
    timing.main(Detectron2)
