from itertools import pairwise

import pytest
import torch
import torchvision
from support.families import CASCADE
from support.helpers import first_batch, tiny_model
from torchvision.models.detection._utils import BoxCoder

from detbench.modeling.roi_heads.box import BoxHead
from detbench.ops.modes import PLAIN

SETTINGS = CASCADE | {"MODEL.GEOMETRY": "aligned", "MODEL.ROI_BOX_HEAD.POOLER_SCALES": 0.25}


@pytest.fixture
def model():
    model = tiny_model(SETTINGS)
    for head in (model.roi_heads.box, *model.roi_heads.box_stages):
        torch.nn.init.normal_(head.predictor.bbox_pred.weight, std=0.3)
        torch.nn.init.normal_(head.predictor.cls_score.weight, std=0.3)
    return model


@torch.no_grad()
def test_detection_is_the_papers_in_torchvisions_operators(model, shapes):
    batch = first_batch(shapes)
    sizes = batch.sizes[:1]
    pyramid = model.eval().features(batch.images[:1], sizes)
    proposals = model.rpn.propose(pyramid, sizes, PLAIN)
    boxes = proposals.boxes[proposals.valid]
    scores = 0
    for stage, head in enumerate((model.roi_heads.box, *model.roi_heads.box_stages), 1):
        pooled = torchvision.ops.roi_align(pyramid.levels[0], [boxes], 7, 0.25, 2, aligned=True)
        logits, deltas = head.predictor(head.feature_extractor(pooled, None))
        scores = scores + logits.softmax(1) / 3
        coder = BoxCoder((10 * stage, 10 * stage, 5 * stage, 5 * stage))
        by_class = coder.decode(deltas.flatten(1), [boxes])
        by_class = torchvision.ops.clip_boxes_to_image(by_class, sizes[0].tolist())
        boxes = by_class[range(len(boxes)), logits[:, 1:].argmax(1) + 1]

    found = model.candidates(pyramid, sizes, 0.0, PLAIN)
    torch.testing.assert_close(found.scores, scores[:, 1:].flatten(), atol=1e-5, rtol=0)
    torch.testing.assert_close(found.boxes, by_class[:, 1:].flatten(0, 1), atol=0.02, rtol=0)


def test_each_stage_trains_on_the_boxes_before_it_at_its_own_iou(model, shapes, monkeypatch):
    batch = first_batch(shapes)
    stages = []
    losses = BoxHead.losses

    def watched(head, logits, deltas, rois, samples, batch):
        stages.append((samples, head.refined(logits, deltas, rois, batch.sizes)))
        return losses(head, logits, deltas, rois, samples, batch)

    monkeypatch.setattr(BoxHead, "losses", watched)
    terms = model(batch)
    assert {"loss_classifier_2", "loss_box_reg_3", "loss_mask"} < set(terms)
    for (samples, _), iou in zip(stages, (0.5, 0.6, 0.7), strict=True):
        for image, valid in enumerate(samples.valid):
            objects = batch.boxes[image, batch.valid[image]]
            best = torchvision.ops.box_iou(samples.boxes[image, valid], objects).amax(1)
            assert (samples.labels[image, valid] > 0).equal(best >= iou)
    for (_, refined), (samples, _) in pairwise(stages):
        origins = torch.cat([refined, batch.boxes[batch.valid]])
        assert (samples.boxes[samples.valid][:, None] == origins).all(2).any(1).all()

    first_stage = model.roi_heads.box.predictor.bbox_pred.weight
    assert torch.autograd.grad(terms["loss_box_reg_2"].total, first_stage, allow_unused=True) == (
        None,
    )


def test_a_plain_detector_starts_a_cascade(train, folder, tmp_path):
    train({"SOLVER.MAX_ITER": 1})
    settings = CASCADE | {"MODEL.WEIGHT": folder / "model_final.pth", "SOLVER.MAX_ITER": 1}
    printed = train(settings | {"OUTPUT_DIR": tmp_path / "next"}).out
    assert "initial values: roi_heads.box_stages\n" in printed
    assert "another model" in train(CASCADE, status=2).err


@pytest.mark.parametrize("convs", [1, 2, 3])
def test_the_rpn_at_sampled_anchors_is_its_dense_output(convs, shapes):
    model = tiny_model({"MODEL.RPN.NUM_CONVS": convs})
    head = model.rpn.head
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    batch = first_batch(shapes)
    pyramid = model.features(batch.images, batch.sizes)
    dense = torch.cat([head(level) for level in pyramid.levels], 1)
    index = torch.arange(0, dense.shape[1], 7).expand(2, -1)
    torch.testing.assert_close(head.at(pyramid, index), dense[:, ::7], atol=1e-4, rtol=1e-4)
