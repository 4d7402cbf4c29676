"""Plug-ins, in this process with its tables put back after, and the two examples."""

import sys
from functools import reduce
from operator import getitem

import pytest
import torch
from support.helpers import ROOT, TINY, logged, on_ranks, read, saved, words

import detbench
from detbench import Predictor, add_config_keys, load_config
from detbench.cli import main
from detbench.config.keys import KEYS
from detbench.config.plugins import installed_plugins
from detbench.errors import InputError

EXAMPLES = ROOT / "examples"
PLUGIN = """
import json
from torch import nn
from detbench import BACKBONES, DATASETS, ROI_HEADS, add_config_keys

add_config_keys({{"MODEL.SLIM.WIDTH": 4}})

@BACKBONES.register("Slim")
class Slim(nn.ModuleList):
    def __init__(self, cfg, norm):
        width = cfg.MODEL.SLIM.WIDTH
        self.out_channels = [width] * 4
        steps = [(3, 4), *[(width, 2)] * 3]
        convs = [nn.Conv2d(c_in, width, step, step, bias=False) for c_in, step in steps]
        super().__init__(nn.Sequential(conv, norm(width)) for conv in convs)

    def forward(self, x):
        return [x := stage(x).relu() for stage in self]

@ROI_HEADS.register("area")
class Area(nn.Linear):
    fixed_shapes = True

    def __init__(self, cfg, channels):
        super().__init__(channels, 1)
        self.register_buffer("pattern", self.weight.new_zeros(2, 3, 4, 4))

    def detect(self, rois):
        return {{"area": super().forward(rois.features.mean((2, 3)))[:, 0]}}

    def forward(self, rois):
        known = rois.fields["area"] >= 0
        error = (self.detect(rois)["area"] - rois.fields["area"] / 1000).abs()
        return {{"loss_area": ((error * known).sum(), known.sum())}}

@DATASETS.register("my_shapes")
def my_shapes():
    return json.load(open({file!r})), {folder!r}
"""
USING = {
    "MODEL.BACKBONE.CONV_BODY": "Slim-FPN",
    "MODEL.RESNETS.NORM_FUNC": "BN",
    "MODEL.SLIM.WIDTH": 6,
    "MODEL.ROI_HEADS.PLUGIN_HEADS": "area",
    "DATASETS.OBJECT_FIELDS": "area",
    "DATASETS.TRAIN": "my_shapes",
    "DATASETS.TEST": "my_shapes",
}


@pytest.fixture(autouse=True)
def forget():
    """Return a function that makes this process one that has seen no plug-in."""
    registries = (detbench.NORM_FUNC, detbench.BACKBONES, detbench.ROI_HEADS, detbench.DATASETS)
    tables = [(x, dict(x)) for x in (KEYS, *(registry._factories for registry in registries))]

    def restore():
        for table, before in tables:
            table.clear()
            table.update(before)
        for name in [x for x in sys.modules if x.startswith(("detbench_plugin_", "slim_"))]:
            del sys.modules[name]
        installed_plugins.cache_clear()

    yield restore
    restore()


@pytest.fixture
def plugin(shapes, tmp_path):
    file = tmp_path / "slim_parts.py"
    file.write_text(PLUGIN.format(file=str(shapes), folder=str(shapes.with_suffix(""))))
    return file


def test_a_backbone_a_head_a_data_set_and_a_key(plugin, train, folder, shapes, forget, tmp_path):
    assert "MODEL.SLIM.WIDTH in the overrides is not a config key" in train(USING, status=2).err
    settings = USING | {"PLUGINS": plugin}
    assert (
        "backbone does not set `fixed_shapes"
        in train(settings | {"ACCELERATE": "on"}, status=2).err
    )
    train(settings, test=True)
    assert saved(folder)["model"]["backbone.body.0.0.weight"].shape == (6, 3, 4, 4)
    assert 0 < logged(folder)[0]["loss_area"] < logged(folder)[0]["loss"]
    assert "segm" in read(folder / "inference/my_shapes/metrics.json")

    forget()
    with pytest.raises(
        InputError, match=r"the head area, the backbone Slim, from .*slim_parts\.py"
    ):
        Predictor(folder)
    assert "Slim" not in detbench.BACKBONES
    predictor = Predictor(folder, threshold=0, overrides={"PLUGINS": plugin})
    assert predictor(shapes.with_suffix("") / "0001.jpg")[0].extras["area"].shape == (10,)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("[(3, 4),", "[(3, 2),", "stride) are [(6, 2), (6, 4)"),
        ("= [width] * 4", "= width", "needs `out_channels`"),
        ("((error * known).sum(), known.sum())", "error.mean()", "(sum, count)"),
        ('"loss_area"', '"loss_objectness"', "which is taken"),
        ('fields["area"] >=', 'fields["age"] >=', "'age'. If that is a field"),
        ("(2, 3)))[:, 0]}", '(2, 3)))[:, 0], "score": rois.labels}', "'score', which is taken"),
        ("return json.load(", "return 1, json.load(", "(annotations, image folder)"),
    ],
)
def test_the_usual_mistakes_are_explained(right, wrong, message, plugin, train):
    plugin.write_text(plugin.read_text().replace(right, wrong))
    assert (
        message in train(USING | {"PLUGINS": plugin, "SOLVER.MAX_ITER": 1}, test=True, status=2).err
    )


def test_a_file_can_import_its_neighbour(plugin, tmp_path):
    (tmp_path / "first.py").write_text("import slim_parts")
    (tmp_path / "a.yaml").write_text("PLUGINS: first.py")
    assert load_config(tmp_path / "a.yaml").MODEL.SLIM.WIDTH == 4


def test_an_installed_package_needs_no_setting(
    plugin, train, folder, forget, monkeypatch, tmp_path
):
    (tmp_path / "slim-1.dist-info").mkdir()
    (tmp_path / "slim-1.dist-info/METADATA").write_text("Name: slim\nVersion: 1\n")
    (tmp_path / "slim-1.dist-info/entry_points.txt").write_text(
        "[detbench.plugins]\nslim = slim_parts\n"
    )
    with monkeypatch.context() as installed:
        installed.syspath_prepend(tmp_path)
        forget()
        train(USING)
    forget()
    with pytest.raises(InputError, match="from its plug-ins: slim"):
        Predictor(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"SOLVER.MINE": 1},
        {"SOLVER.OPTIMIZER": "Lion"},
        {"MODEL.RPN.NUM_CONVS": "mine", "MODEL.ROI_BOX_HEAD.CASCADE_IOUS": "mine"},
    ],
)
def test_a_checkpoint_opens_without_its_plugins_settings(settings, train, folder):
    train({"SOLVER.MAX_ITER": 1})
    checkpoint = saved(folder)
    for name, value in settings.items():
        *sections, leaf = name.split(".")
        reduce(getitem, sections, checkpoint["config"])[leaf] = value
    torch.save(checkpoint, folder / "model_final.pth")
    with pytest.raises(InputError, match=next(iter(settings))):
        Predictor(folder)

    torch.save(checkpoint | {"plugins": ["fork.py"]}, folder / "model_final.pth")
    assert Predictor(folder).classes == checkpoint["classes"]
    train({"SOLVER.MAX_ITER": 2})
    assert saved(folder)["iteration"] == 2


@pytest.mark.parametrize(
    "keys",
    [
        {"SEED": 1},
        {"SOLVER.OPTIMIZER": "Lion"},
        {"SEED.MINE": 1},
        {"MODEL.RPN": 1},
        {"mine": 1},
        {"MINE": None},
    ],
)
def test_keys_that_cannot_be_added(keys):
    with pytest.raises(InputError, match="Cannot add"):
        add_config_keys(keys)


def test_added_keys_are_typed_like_any_other():
    add_config_keys({"MINE": {"SIZES": [1, 2], "ON": False}})
    assert load_config(TINY, ["MINE.SIZES", "3,4", "MINE.ON", "yes"]).MINE == {
        "SIZES": (3, 4),
        "ON": True,
    }
    with pytest.raises(InputError, match="whole number"):
        load_config(TINY, ["MINE.SIZES", "wide"])


def test_a_legacy_catalog_file(train, shapes, folder, tmp_path):
    train({"OUTPUT_DIR": tmp_path / "first"})
    catalog = tmp_path / "maskrcnn_benchmark/config/paths_catalog.py"
    catalog.parent.mkdir(parents=True)
    catalog.write_text(f"""
class DatasetCatalog:
    @staticmethod
    def get(name):
        if name == "pets":
            return dict(factory="PetLoader", args={{}})
        if name != "coco_2017_val":
            raise RuntimeError(name)
        args = dict(root={str(shapes.with_suffix(""))!r}, ann_file={str(shapes)!r})
        return dict(factory="COCODataset", args=args)

class ModelCatalog:
    get = {{"Mine/first": {str(tmp_path / "first/model_final.pth")!r}}}.__getitem__
""")
    settings = {"PATHS_CATALOG": catalog, "MODEL.WEIGHT": "catalog://Mine/first"}
    assert "needs a native loader" in train(settings | {"DATASETS.TRAIN": "pets"}, status=2).err
    assert "from catalog://Mine/first" in train(settings | {"DATASETS.TRAIN": "coco_2017_val"}).out
    catalog.write_text("raise SystemExit('a checkpoint must not import this')")
    assert Predictor(folder.rename(tmp_path / "moved")).classes == ["disc", "square", "triangle"]


def test_the_norm_example(train, folder, forget, tmp_path):
    parts = {
        f"MODEL.{x}.NORM_FUNC": "ChannelNorm" for x in ("FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD")
    }
    train(parts | {"PLUGINS": EXAMPLES / "channel_norm.py"}, test=True)
    x = torch.randn(2, 5, 3, 3)
    expected = (x - x.mean(1, keepdim=True)) / (x.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
    torch.testing.assert_close(detbench.NORM_FUNC["ChannelNorm"](5)(x), expected)
    forget()
    again = {"MODEL.WEIGHT": folder / "model_final.pth", "OUTPUT_DIR": tmp_path / "again"}
    assert "needs the norm ChannelNorm, from its plug-ins" in train(again, status=2).err


@pytest.mark.long
def test_person_search_learns_alike_on_one_and_two_ranks_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES / "person_search")
    import figures

    figures.draw(tmp_path / "runs/figures/train.json", 200, 30, strangers=0.2, seed=0)
    figures.draw(gallery := tmp_path / "runs/figures/gallery.json", 20, 10, strangers=0, seed=1)
    # Each rank reports its own table and queue, which DDP's broadcast would otherwise hide.
    (spy := tmp_path / "spy.py").write_text(SPY)

    def command(name, steps, **more):
        settings = {"OUTPUT_DIR": name, "SOLVER.MAX_ITER": steps, "SOLVER.LOG_PERIOD": 1} | more
        settings["DTYPE"] = "float32"  # One and two ranks are compared closely.
        return [
            "train",
            "--config",
            str(EXAMPLES / "person_search/config.yaml"),
            "--skip-test",
            *words(settings),
        ]

    watched = {
        "SOLVER.LR_DECAY": "step",
        "PLUGINS": (str(EXAMPLES / "person_search/reid.py"), str(spy)),
    }
    runs = {"two": command("two", STEPS), "straight": command("straight", 4, **watched)}
    runs |= {"half": command("resumed", 2, **watched), "rest": command("resumed", 4, **watched)}
    assert not any(on_ranks(2, runs, tmp_path).values())
    assert (
        main(command("one", STEPS)) == main(command("alone", 4, **{"SOLVER.LR_DECAY": "step"})) == 0
    )

    straight, resumed, alone = (saved(x)["model"] for x in ("straight", "resumed", "alone"))
    torch.testing.assert_close(resumed, straight, atol=0, rtol=0)
    for name in ("table", "queue"):
        ours = straight[f"roi_heads.reid.{name}"]
        assert ours.any() and torch.equal(*(torch.load(f"rank{x}.pt")[name] for x in (0, 1)))
        torch.testing.assert_close(ours, alone[f"roi_heads.reid.{name}"], atol=1e-2, rtol=0)
    one, two = (figures.search(tmp_path / name, gallery) for name in ("one", "two"))
    assert min(one, two) > 0.6 and abs(one - two) < 0.1, (one, two)
    for name in ("one", "two"):  # A box head that the matching loss has killed stays near 0.9.
        assert logged(tmp_path / name)[-1]["loss_box_reg"] < 0.4


STEPS = 200  # Without its loss, the head reaches an mAP of about 0.2.
SPY = """
import os, torch, detbench

head = detbench.ROI_HEADS["reid"]
remember = head.remember

def remember_and_tell(self, *rows):
    remember(self, *rows)
    torch.save(self.state_dict(), f"rank{os.environ['RANK']}.pt")

head.remember = remember_and_tell
"""
