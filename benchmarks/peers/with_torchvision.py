"""torchvision's Mask R-CNN, with a plain DataLoader, and scored by pycocotools."""

import random
import re
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import timing
import torch
import torchvision
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.utils.data import DataLoader, Dataset
from torchvision.models import detection
from torchvision.ops import FrozenBatchNorm2d, box_convert

NAMES = {
    r"stem\.": "",
    r"fpn_(inner|layer)(\d)": lambda m: f"{m[1]}_blocks.{int(m[2]) - 1}.0",
    r"head\.conv": "head.conv.0.0",
    r"mask\.feature_extractor\.mask_fcn(\d)": lambda m: f"mask_head.{int(m[1]) - 1}.0",
    r"box\.feature_extractor": "box_head",
    r"\.predictor": "_predictor",
}


class Images(Dataset):
    def __init__(self, coco: COCO, training: bool) -> None:
        self.coco, self.training = coco, training
        self.ids = [x for x in coco.imgs if coco.imgToAnns[x] or not training]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Any]:
        pixels = cv2.imread(self.coco.imgs[self.ids[index]]["file_name"])
        image = torch.from_numpy(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)).permute(2, 0, 1)
        if not self.training:
            return image, self.ids[index]
        objects = self.coco.imgToAnns[self.ids[index]]
        boxes = box_convert(torch.tensor([x["bbox"] for x in objects]), "xywh", "xyxy")
        masks = torch.from_numpy(np.stack([self.coco.annToMask(x) for x in objects]))
        if random.random() < 0.5:
            image, masks = image.flip(-1), masks.flip(-1)
            boxes[:, [0, 2]] = image.shape[-1] - boxes[:, [2, 0]]
        return image, {
            "boxes": boxes,
            "masks": masks,
            "labels": torch.tensor([x["category_id"] for x in objects]),
        }


def build(cfg: Any) -> detection.MaskRCNN:
    model, rpn = cfg.MODEL, cfg.MODEL.RPN
    width, box, convs = (
        model.RESNETS.BACKBONE_OUT_CHANNELS,
        model.ROI_BOX_HEAD,
        model.ROI_MASK_HEAD.CONV_LAYERS,
    )
    body = torchvision.models.get_model(
        "resnet" + model.BACKBONE.CONV_BODY.split("-")[1], norm_layer=FrozenBatchNorm2d
    )
    for part in (body.conv1, body.layer1):
        part.requires_grad_(False)
    levels, widths = (
        {f"layer{i + 1}": str(i) for i in range(4)},
        [body.inplanes // 2**i for i in (3, 2, 1, 0)],
    )
    sizes = tuple(tuple(np.atleast_1d(x).tolist()) for x in rpn.ANCHOR_SIZES)
    return detection.MaskRCNN(
        detection.backbone_utils.BackboneWithFPN(body, levels, widths, width),
        min_size=cfg.INPUT.MIN_SIZE_TRAIN,
        max_size=cfg.INPUT.MAX_SIZE_TRAIN,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(
            sizes, (tuple(rpn.ASPECT_RATIOS),) * 5
        ),
        rpn_pre_nms_top_n_train=rpn.PRE_NMS_TOP_N_TRAIN,
        rpn_pre_nms_top_n_test=rpn.PRE_NMS_TOP_N_TEST,
        rpn_post_nms_top_n_train=rpn.FPN_POST_NMS_TOP_N_TRAIN,
        rpn_post_nms_top_n_test=rpn.FPN_POST_NMS_TOP_N_TEST,
        rpn_batch_size_per_image=rpn.BATCH_SIZE_PER_IMAGE,
        box_batch_size_per_image=model.ROI_HEADS.BATCH_SIZE_PER_IMAGE,
        box_head=detection.faster_rcnn.TwoMLPHead(width * 49, box.MLP_HEAD_DIM),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(box.MLP_HEAD_DIM, box.NUM_CLASSES),
        mask_head=detection.mask_rcnn.MaskRCNNHeads(width, convs, 1),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(convs[-1], convs[-1], box.NUM_CLASSES),
    )


class Torchvision:
    version = f"torchvision {torchvision.__version__}"

    def __init__(self, job: Any) -> None:
        tensors, cfg = timing.load_checkpoint(job, by_size=False)
        for pattern, theirs in NAMES.items():
            tensors = {re.sub(pattern, theirs, name): x for name, x in tensors.items()}
        self.job, self.model = job, build(cfg).to(timing.DEVICE)
        self.model.load_state_dict(tensors)
        torch.backends.cuda.matmul.allow_tf32 = True
        if timing.GPU or "channels-last" in job.setting:
            self.model.to(memory_format=torch.channels_last)
        if "compiled" in job.setting:
            self.model.backbone.compile()
        self.autocast = torch.autocast(timing.DEVICE, torch.bfloat16, enabled="bf16" in job.setting)
        trained = [x for x in self.model.parameters() if x.requires_grad]
        self.sgd = torch.optim.SGD(trained, 0, 0.9, weight_decay=1e-4, fused=True)

    def _loader(self, images: Images, groups: list[list[int]]) -> DataLoader:
        options = {"num_workers": self.job.workers, "pin_memory": timing.GPU}
        return DataLoader(images, batch_sampler=groups, collate_fn=list, **options)

    def batches(self) -> Iterator[Any]:
        images, size, groups = Images(COCO(self.job.train), True), self.job.batch, []
        for wide in (True, False):  # Its reference script groups by aspect ratio too.
            own = [
                i
                for i, x in enumerate(images.coco.loadImgs(images.ids))
                if (x["width"] > x["height"]) == wide
            ]
            random.Random(0).shuffle(own)
            groups += [own[i : i + size] for i in range(0, len(own) - size + 1, size)]
        random.Random(0).shuffle(groups)
        for batch in self._loader(images, groups * 10):
            targets = [
                {k: x.to(timing.DEVICE, non_blocking=True) for k, x in y.items()} for _, y in batch
            ]
            yield [x.to(timing.DEVICE, non_blocking=True) / 255 for x, _ in batch], targets

    def step(self, batch: Any) -> None:
        self.sgd.zero_grad()
        with self.autocast:
            loss = sum(self.model(*batch).values())
        loss.backward()
        self.sgd.step()

    @torch.inference_mode()
    def _detect(self, images: list[torch.Tensor]) -> list[dict[str, torch.Tensor]]:
        with self.autocast:
            found = self.model.eval()(
                [x.to(timing.DEVICE, non_blocking=True) / 255 for x in images]
            )
        # Thresholding first, and in the order that pycocotools wants, is the cheapest way out.
        return [
            {
                k: x.cpu()
                for k, x in (y | {"masks": (y["masks"][:, 0] > 0.5).mT.contiguous()}).items()
            }
            for y in found
        ]

    def predict(self, image: np.ndarray) -> object:
        return self._detect([torch.from_numpy(image).permute(2, 0, 1)])

    def evaluate(self) -> float:
        truth, results, size = COCO(self.job.test), [], 8 if timing.GPU else 1
        shapes = [x["width"] / x["height"] for x in truth.imgs.values()]
        order = np.argsort(shapes, kind="stable").tolist()  # Batches of like shapes pad least.
        groups = [order[i : i + size] for i in range(0, len(order), size)]
        for batch in self._loader(Images(truth, False), groups):
            for (_, image), found in zip(batch, self._detect([x for x, _ in batch]), strict=True):
                boxes = box_convert(found["boxes"].float(), "xyxy", "xywh").tolist()
                masks = coco_mask.encode(found["masks"].numpy().view(np.uint8).T)
                rows = zip(
                    found["labels"].tolist(), found["scores"].tolist(), boxes, masks, strict=True
                )
                fields = "category_id", "score", "bbox", "segmentation"
                results += [dict(zip(fields, row, strict=True), image_id=image) for row in rows]
        if not results:
            return 0
        for task in ("bbox", "segm"):
            scorer = COCOeval(truth, truth.loadRes(results), task)
            scorer.evaluate()
            scorer.accumulate()
            scorer.summarize()
        return scorer.stats[0]


if __name__ == "__main__":
    timing.main(Torchvision)
