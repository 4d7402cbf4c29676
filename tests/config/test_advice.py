"""What is said about unknown keys, other libraries' configs, and sizes that are capped."""

import pytest
from support.helpers import ROOT

from detbench import load_config
from detbench.assembly import consistency
from detbench.errors import InputError, suggest


def refusal(*arguments):
    with pytest.raises(InputError) as caught:
        load_config(*arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    "name",
    [
        "MODEL.ROI_BOX_EXTRA_HEAD.ENABLE",
        "DATASETS.READER",
        "MODEL.TYPE",
        "MODEL.FCOS_ON",
        "MODEL.FCOS.PRIOR_PROB",
        "MODEL.MASKIOU_ON",
        "SOLVER.LR_SCHEDULER_NAME",
    ],
)
def test_a_forks_key_is_pointed_to_plugins_and_to_no_other_key(name):
    message = refusal(None, [name, 1])
    assert "plug-in" in message
    assert "Did you mean" not in message


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("SOLVR.BASE_LR", "SOLVER.BASE_LR"),
        ("MODEL.ROI_HEAD.NMS", "MODEL.ROI_HEADS.NMS"),
        ("SOLVER.NUM_WORKERS", "DATALOADER.NUM_WORKERS"),
        ("input.min_size_test", "INPUT.MIN_SIZE_TEST"),
        ("MODEL.BACKBONE.OUT_CHANNELS", "MODEL.RESNETS.BACKBONE_OUT_CHANNELS"),
    ],
)
def test_a_misspelt_or_misplaced_key_gets_the_right_one(typed, meant):
    assert f"Did you mean {meant}?" in refusal(None, [typed, 1])


def test_a_shared_folder_or_suffix_does_not_make_names_alike():
    assert suggest("finetune/other.yaml", ["finetune/small.yaml"]) == ""
    assert suggest("val.json", ["test.json"]) == ""
    assert suggest("trian.json", ["train.json"]) == " Did you mean train.json?"


@pytest.mark.parametrize(
    ("name", "text", "library"),
    [
        ("a.yaml", "MODEL: {TYPE: rcnn}\nNUM_GPUS: 2\nTRAIN: {SCALES: [500]}", "Detectron config"),
        ("a.yaml", "VERSION: 2\nMODEL: {ANCHOR_GENERATOR: {SIZES: [[8]]}}", "detectron2 config"),
        ("a.yaml", "_BASE_: gone.yaml\nMODEL: {WEIGHTS: 'detectron2://a'}", "detectron2 config"),
        ("a.py", "model = dict(\n    a=1,\n)\nif a:\n    b: c\nelse: d: e", "is Python"),
        ("a.py", "from a import model\n", "is Python"),
    ],
)
def test_another_librarys_config_is_named(name, text, library, tmp_path):
    (tmp_path / name).write_text(text)
    assert library in refusal(tmp_path / name)


@pytest.fixture
def size_warnings(monkeypatch):
    def collect(*arguments):
        warnings = []
        monkeypatch.setattr(consistency.log, "warning", warnings.append)
        consistency.warn_of_capped_sizes(load_config(*arguments), training=True)
        return " ".join(warnings)

    return collect


def test_no_shipped_recipe_is_warned_of_a_cap(size_warnings):
    assert not any(size_warnings(file) for file in (ROOT / "configs").rglob("*.yaml"))


def test_a_capped_size_is_warned_of_unless_it_fixes_the_long_side(size_warnings):
    assert "raise INPUT.MAX_SIZE_TEST to 2276" in size_warnings(None, ["INPUT.MIN_SIZE_TEST", 1280])
    assert "every image" in size_warnings(None, ["INPUT.MIN_SIZE_TRAIN", "800,1400"])
    assert not size_warnings(None, {"INPUT.MIN_SIZE_TEST": 1280, "INPUT.MAX_SIZE_TEST": 2276})
    assert not size_warnings(None, {"INPUT.MIN_SIZE_TEST": 1024, "INPUT.MAX_SIZE_TEST": 1024})


def test_training_testing_and_prediction_all_warn(train, cli, arguments, folder, shapes, tmp_path):
    capped = {"INPUT.MAX_SIZE_TEST": 70, "SOLVER.MAX_ITER": 1}
    image = next(shapes.with_suffix("").iterdir())
    for outcome in (
        train(capped),
        cli("test", *arguments(capped)),
        cli("predict", folder, image, "--output", tmp_path / "out"),
    ):
        assert (outcome.out + outcome.err).count("INPUT.MAX_SIZE_TEST 70 caps") == 1
