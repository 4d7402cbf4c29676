"""maskrcnn-benchmark's own configs build the same models, and train."""

import pytest
import torch
from support import exports
from support.helpers import logged, read, shared, words

from detbench import build_model, load_config

SMALL = {
    "MODEL.WEIGHT": "",
    "INPUT.MIN_SIZE_TRAIN": 128,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 1,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
}


def count_tensors(cfg):
    with torch.device("meta"):
        model = build_model(cfg)
    trainable = [x for x in model.parameters() if x.requires_grad]
    return {
        "state_dict_keys": len(model.state_dict()),
        "parameters": sum(x.numel() for x in model.parameters()),
        "trainable_parameters": sum(x.numel() for x in trainable),
        "trainable_tensors": len(trainable),
    }


def is_refused(entry):
    """The index lists Pascal VOC as out of scope, but its labels are read."""
    return entry["out_of_scope"] not in (None, "voc")


def test_every_legacy_config_has_the_originals_counts_or_is_refused(cli, folder):
    index = read(shared("reference", "config_index.json"))
    counts = {}  # Many configs describe the same model, which is built only once.
    for name, expected in index.items():
        config = shared("reference", "configs", name)
        if is_refused(expected):
            printed = cli(
                "train", "--config", config, "--skip-test", "OUTPUT_DIR", folder, status=2
            )
            message = printed.err.splitlines()[-1]
            assert expected["out_of_scope"] in message.lower(), name
            assert "R-18-FPN" in message or "cocostyle" in message
        else:
            cfg = load_config(config)
            model = str({key: value for key, value in cfg.MODEL.items() if key != "WEIGHT"})
            if model not in counts:
                counts[model] = count_tensors(cfg)
            assert counts[model].items() <= expected.items(), name
    assert sum(not is_refused(x) for x in index.values()) == 57


@pytest.mark.parametrize(
    "name",
    [
        "e2e_mask_rcnn_R_50_C4_1x",
        "e2e_keypoint_rcnn_R_50_FPN_1x",
        "retinanet/retinanet_R-50-FPN_P5_1x",
        "rpn_R_50_C4_1x",
        "dcn/e2e_faster_rcnn_mdconv_R_50_FPN_1x",
    ],
)
def test_a_legacy_config_trains_a_step_on_coco(name, cli, folder):
    config = shared("reference", "configs", f"{name}.yaml")
    labels = "person_keypoints.json" if "keypoint" in name else "instances.json"
    file = shared("data", "coco_mini", labels)
    settings = SMALL | {
        "DATASETS.TRAIN": file,
        "DATASETS.TEST": file,
        "MODEL.ROI_BOX_HEAD.NUM_CLASSES": len(read(file)["categories"]) + 1,
        "OUTPUT_DIR": folder,
    }
    cli("train", "--config", config, "--skip-test", *words(settings))
    (step,) = logged(folder)
    assert step["skipped"] == 0


def test_a_legacy_config_trains_and_scores_on_pascal_vocs_own_layout(cli, folder, tmp_path):
    root = tmp_path / "datasets" / "voc" / "VOC2007"
    exports.save_images(root / "JPEGImages")
    exports.write_voc(root)
    for split, stem in [("train", "a b"), ("val", "c"), ("test", "d")]:
        exports.save(root / "ImageSets" / "Main" / f"{split}.txt", stem)
    config = shared("reference", "configs", "pascal_voc/e2e_faster_rcnn_R_50_C4_1x_1_gpu_voc.yaml")
    settings = {"INPUT.MIN_SIZE_TEST": 128, "MODEL.RPN.POST_NMS_TOP_N_TEST": 8}
    cli("train", "--config", config, *words(SMALL | settings | {"OUTPUT_DIR": folder}))
    assert logged(folder)[0]["skipped"] == 0
    scored = read(folder / "inference" / "voc_2007_test" / "metrics.json")
    assert list(scored) == ["bbox"]
