"""The files behind `catalog://` names: Detectron's backbones and its COCO baselines."""

_ROOT = "https://dl.fbaipublicfiles.com/detectron"
# The name in the catalog, and the file on the server.
_BACKBONES = {
    "MSRA/R-50": "MSRA/R-50",
    "MSRA/R-101": "MSRA/R-101",
    "MSRA/R-50-GN": "47261647/R-50-GN",
    "MSRA/R-101-GN": "47592356/R-101-GN",
    "FAIR/20171220/X-101-32x8d": "20171220/X-101-32x8d",
}
# The model's id in Detectron's model zoo, its config, and the suffix of its training run.
_DETECTORS = [
    (35857197, "e2e_faster_rcnn_R-50-C4_1x", "01_33_49.iAX0mXvW"),
    (35857345, "e2e_faster_rcnn_R-50-FPN_1x", "01_36_30.cUF7QR7I"),
    (35857890, "e2e_faster_rcnn_R-101-FPN_1x", "01_38_50.sNxI7sX7"),
    (36761737, "e2e_faster_rcnn_X-101-32x8d-FPN_1x", "06_31_39.5MIHi1fZ"),
    (35858791, "e2e_mask_rcnn_R-50-C4_1x", "01_45_57.ZgkA7hPB"),
    (35858933, "e2e_mask_rcnn_R-50-FPN_1x", "01_48_14.DzEQe4wC"),
    (35861795, "e2e_mask_rcnn_R-101-FPN_1x", "02_31_37.KqyEK4tT"),
    (36761843, "e2e_mask_rcnn_X-101-32x8d-FPN_1x", "06_35_59.RZotkLKI"),
    (37129812, "e2e_mask_rcnn_X-152-32x8d-FPN-IN5k_1.44x", "09_35_36.8pzTQKYK"),
    (37697547, "e2e_keypoint_rcnn_R-50-FPN_1x", "08_42_54.kdzV35ao"),
]


def _detector_url(model_id: int, config: str, run: str) -> str:
    dataset = "keypoints_coco_2014" if "keypoint" in config else "coco_2014"
    return (
        f"{_ROOT}/{model_id}/12_2017_baselines/{config}.yaml.{run}/output/train/"
        f"{dataset}_train%3A{dataset}_valminusminival/generalized_rcnn/model_final.pkl"
    )


_BACKBONE_URLS = {
    f"ImageNetPretrained/{name}": f"{_ROOT}/ImageNetPretrained/{file}.pkl"
    for name, file in _BACKBONES.items()
}
_DETECTOR_URLS = {
    f"Caffe2Detectron/COCO/{model_id}/{config}": _detector_url(model_id, config, run)
    for model_id, config, run in _DETECTORS
}
MODEL_URLS = _BACKBONE_URLS | _DETECTOR_URLS
