"""Defaults, recipes, files and overrides."""

import math
import re
import runpy

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.helpers import ROOT, TINY, logged, shared

from detbench import load_config
from detbench.assembly.resolve import resolve
from detbench.config.keys import KEYS
from detbench.config.node import flatten
from detbench.errors import InputError

RECIPES = sorted(
    x.relative_to(ROOT / "configs").as_posix() for x in (ROOT / "configs").rglob("*.yaml")
)


def test_defaults_are_the_original_ones():
    theirs = dict(flatten(yaml.safe_load(shared("reference", "default_config.yaml").read_text())))
    ours = dict(flatten(load_config().to_dict()))
    different = {
        name for name, value in theirs.items() if "FBNET" not in name and ours[name] != value
    }
    assert different == {"MODEL.DEVICE", "DTYPE", "MODEL.RPN.FPN_POST_NMS_PER_BATCH"}


def test_a_full_dump_by_the_original_loads():
    cfg = load_config(
        shared("reference", "default_config.yaml"),
        ["PATHS_CATALOG", "/x/maskrcnn_benchmark/config/paths_catalog.py"],
    )
    assert cfg.MODEL.DEVICE == "cuda"


@pytest.mark.parametrize("recipe", RECIPES)
def test_shipped_recipes_are_valid(recipe):
    cfg = load_config(recipe)
    if not recipe.startswith("base/"):
        assert resolve(cfg).MODEL.WEIGHT or "demo" in recipe


@pytest.mark.parametrize(
    "recipe", [x for x in RECIPES if "e2e_" in x and "/" not in x.removeprefix("gn_baselines/")]
)
def test_a_recipe_with_a_legacy_name_has_the_legacy_settings(recipe):
    ours, theirs = load_config(recipe), load_config(shared("reference", "configs", recipe))
    for name in KEYS:
        unread = name.startswith("MODEL.ROI_MASK_HEAD") and not ours.MODEL.MASK_ON
        unread |= "keypoint" in recipe and name == "MODEL.ROI_BOX_HEAD.NUM_CLASSES"  # from the data
        assert (
            unread
            or name.startswith(("DATASETS", "SOLVER.REFERENCE"))
            or ours.at(name) == theirs.at(name)
        ), name


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("SOLVER.BASE_LR", "1", 1.0),
        ("SOLVER.BASE_LR", "1e-4", 1e-4),
        ("SOLVER.MAX_ITER", "3.0", 3),
        ("SOLVER.MAX_ITER", "9e4", 90000),
        ("SOLVER.MAX_ITER", "90_000", 90000),
        ("SOLVER.CLIP_GRAD_NORM_TYPE", "inf", math.inf),
        ("MODEL.MASK_ON", "true", True),
        ("MODEL.MASK_ON", "False", False),
        ("ACCELERATE", "on", "on"),
        ("ACCELERATE", "off", "off"),
        ("OUTPUT_DIR", "123", "123"),
        ("OUTPUT_DIR", "0010", "0010"),
        ("OUTPUT_DIR", "2024-05-01", "2024-05-01"),
        ("MODEL.WEIGHT", '""', ""),
        ("DATASETS.TRAIN", "my data, v2/a.json", ("my data, v2/a.json",)),
        ("DATASETS.TRAIN", '("a", "b")', ("a", "b")),
        ("DATASETS.TRAIN", "(a.json::images,b)", ("a.json::images", "b")),
        ("DATASETS.TRAIN", r'("C:\train.json",)', (r"C:\train.json",)),
        ("DATASETS.TEST", "()", ()),
        ("INPUT.MIN_SIZE_TRAIN", "800", (800,)),
        ("INPUT.MIN_SIZE_TRAIN", "(800)", (800,)),
        ("INPUT.MIN_SIZE_TRAIN", "640,800", (640, 800)),
        ("INPUT.MIN_SIZE_TRAIN", "[640, 800]", (640, 800)),
        ("MODEL.RPN.ANCHOR_SIZES", "((8, 12), (16, 24))", ((8.0, 12.0), (16.0, 24.0))),
    ],
)
def test_what_people_type_reads_alike_in_overrides_and_files(name, typed, value, tmp_path):
    (tmp_path / "a.yaml").write_text(f"{name}: {typed}\n")
    for cfg in (
        load_config(None, [name, typed]),
        load_config(None, [f"{name}={typed}"]),
        load_config(tmp_path / "a.yaml"),
    ):
        assert repr(cfg.at(name)) == repr(value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["SOLVER.BASELR", "1"], "Did you mean SOLVER.BASE_LR"),
        (["MODEL.WEIGHTS", "x"], r"Did you mean MODEL.WEIGHT\?"),
        (["max_iter", "1"], "Did you mean SOLVER.MAX_ITER"),
        (["SOLVER", "1"], "is a section"),
        (["SOLVER.MAX_ITER", "1.5"], "whole number"),
        (["SOLVER.MAX_ITER", "True"], "whole number"),
        (["SOLVER.MAX_ITER", "0"], "at least 1"),
        (["SOLVER.BASE_LR", "nan"], "a number"),
        (["SOLVER.MAX_ITER", "SEED", "1"], "SOLVER.MAX_ITER has no value"),
        (["INPUT.PIXEL_MEAN", "(1, 2)"], "takes 3 values"),
        (["INPUT.MIN_SIZE_TRAIN", "(640, wide)"], "whole number"),
        (["DTYPE", "bf16"], "Did you mean bfloat16"),
        (["MODEL.BACKBONE.CONV_BODY", "FBNet"], "no FBNet"),
        (["AMP_VERBOSE", "True"], "Remove the key"),
        (["MODEL.RPN.ANCHOR_SIZES", "(32, 64)"], "5 levels"),
        (["MODEL.ROI_MASK_HEAD.RESOLUTION", "14"], "Set it to 28"),
        (["MODEL.RESNETS.NUM_GROUPS", "32"], "no bottlenecks"),
        (["MODEL.ROI_HEADS.BG_IOU_THRESHOLD", "0.6"], "above FG_IOU_THRESHOLD"),
        (["TEST.EXPECTED_RESULTS", "[('bbox', 'AP')]"], "mean, std"),
    ],
)
def test_wrong_settings_are_refused_with_a_fix(overrides, message):
    with pytest.raises(InputError, match=message):
        resolve(load_config(TINY, overrides))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SOLVER:\n  GAMMA: 1\n\tMAX_ITER: 3\n", "line 3.*spaces, not tabs"),
        ("SOLVER:\n  GAMMA: 3\nSOLVER:\n  GAMMA: 1\n", "GAMMA, first set at line 2, is repeated"),
        ("SOLVER: [1\n", "not valid YAML"),
        ("- 1\n", "holds no settings"),
        ("SEED: !!python/name:os.getpid\n", "not valid YAML"),
        ("_BASE_: a.yaml\n", "its own _BASE_"),
        ("_BASE_: nowhere.yaml\n", "nowhere.yaml"),
        ("SEED: &x [*x]\n", "not valid YAML"),
    ],
)
def test_wrong_files_are_refused_with_a_fix(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "a.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_bases_apply_in_order_in_any_unicode(encoding, tmp_path):
    (tmp_path / "sub").mkdir()
    files = {
        "sub/a.yaml": "SEED: 1\r\nOUTPUT_DIR: läufe\r\nDTYPE: float16\r\nSOLVER:\r\n",
        "b.yaml": "SEED: 2\nDTYPE: bfloat16\n",
        "sub/c.yaml": "_BASE_: [a.yaml, ../b.yaml]\nDTYPE: float32\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode(encoding))
    cfg = load_config(tmp_path / "sub/c.yaml")
    assert (cfg.OUTPUT_DIR, cfg.SEED, cfg.DTYPE) == ("läufe", 2, "float32")


@given(
    st.sampled_from(sorted(KEYS)),
    st.text(max_size=12) | st.from_regex(r"[-()\[\]{},.:'e0-9 ]{1,9}", fullmatch=True),
)
@example("PATHS_CATALOG", "")
def test_any_override_gives_a_config_or_a_clear_error(name, typed):
    try:
        cfg = resolve(load_config(TINY, [name, typed]))
    except InputError as error:
        message = str(error)
    else:
        assert type(cfg.at(name)) is type(KEYS[name].default)
        return
    assert name.split(".")[-1] in message


PLAIN = "MODEL:\n  RPN:\n    MIN_SIZE: 2\n  MASK_ON: True\nSOLVER:\n  STEPS: (3, 4)  # two\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("  ", "\t"),
        PLAIN.replace("  ", "\t").replace(": ", ":\t").replace("\n", "\t\r\n"),
        PLAIN.replace("  MASK_ON: True\n", "") + "MODEL:\n  MASK_ON: True\n",
        PLAIN + "MODEL:\nSOLVER:\n",
        PLAIN * 2,
    ],
    ids=["BOM", "CRLF", "tabs", "more tabs", "a section twice", "once empty", "all twice"],
)
def test_one_config_saved_in_ordinary_ways(text, tmp_path):
    (tmp_path / "a.yaml").write_bytes(text.encode())
    expected = {"MODEL.RPN.MIN_SIZE": 2, "MODEL.MASK_ON": True, "SOLVER.STEPS": (3, 4)}
    assert load_config(tmp_path / "a.yaml").chosen() == expected


PIECES = [
    *" \t\n:-,[]{}()'\"#&*!|>%@?\0",
    "SEED",
    "<<: ",
    "!!bool ",
    "!!set ",
    "&a ",
    "*a",
    "1e999",
]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, len(PLAIN)), st.integers(0, 9), st.sampled_from(PIECES))))
def test_any_damaged_file_gives_a_config_or_a_clear_error(tmp_path_factory, edits):
    text, file = PLAIN, tmp_path_factory.getbasetemp() / "damaged.yaml"
    for place, cut, piece in edits[:4]:
        text = text[:place] + piece + text[place + cut :]
    file.write_text(text)
    try:
        message = str(file) * (set(load_config(file).chosen()) <= set(KEYS))
    except InputError as error:
        message = str(error)
    assert str(file) in message


def test_values_assigned_in_python_are_checked_too():
    cfg = load_config(TINY)
    cfg.defrost()
    cfg.SOLVER.MAX_ITER = "7"
    assert resolve(cfg).SOLVER.MAX_ITER == 7
    cfg.SOLVER.MAXITER = 7
    with pytest.raises(InputError, match=r"Did you mean SOLVER\.MAX_ITER"):
        resolve(cfg)


def test_a_saved_config_repeats_the_run_and_derives_again(train, cli, folder, tmp_path):
    train()
    assert (
        yaml.safe_load((folder / "config.yml").read_text())["MODEL"]["ROI_BOX_HEAD"]["NUM_CLASSES"]
        == 4
    )
    assert "MODEL.ROI_BOX_HEAD.NUM_CLASSES" not in load_config(folder / "config.yml").chosen()

    cli("train", "--config", folder / "config.yml", "--skip-test", "OUTPUT_DIR", tmp_path / "again")
    assert [x["loss"] for x in logged(tmp_path / "again")] == [x["loss"] for x in logged(folder)]

    edited = (folder / "config.yml").read_text().replace("  NUM_CLASSES: 4", "  NUM_CLASSES: 9")
    (folder / "config.yml").write_text(edited)
    assert load_config(folder / "config.yml").chosen()["MODEL.ROI_BOX_HEAD.NUM_CLASSES"] == 9


def test_the_reference_page_is_current_and_has_a_line_on_every_key():
    page = (ROOT / "docs/keys.md").read_text()
    assert page == runpy.run_path(str(ROOT / "docs/write_keys.py"))["render"]()
    assert len(re.findall(r"(?m)^\| `\w+` \| `.+` \| .+\. \|$", page)) == len(KEYS)
