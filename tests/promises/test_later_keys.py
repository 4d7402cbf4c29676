"""A plug-in that was written for a release may have keys whose names detbench took later."""

import json
from pathlib import Path

import pytest
import torch

from detbench import Predictor
from detbench.config.keys import KEYS, LATER_DEFAULTS

RELEASED = json.loads(Path(__file__).with_name("interface_0.1.0.json").read_text())
# These were released without giving way to a plug-in's key.
RESERVED = {
    "DATASETS.SKIP_MISSING",
    "INPUT.BIT_DEPTH",
    "INPUT.TILE_SIZE",
    "MODEL.BATCH_NORM.FREEZE_AFTER",
    "TEST.EXPECTED_SCALE",
    "TEST.TILE_SIZE",
}


@pytest.fixture
def forget_plugin_keys():
    before = dict(KEYS)
    yield lambda: KEYS.update(before)
    KEYS.update(before)


def test_every_key_that_the_first_release_lacked_is_listed():
    released = {line.split(" = ")[0] for line in RELEASED["keys"]}
    built_in = {name for name, key in KEYS.items() if not key.from_plugin}
    assert built_in - released - RESERVED == set(LATER_DEFAULTS)


def test_a_plugin_keeps_such_keys_and_they_change_nothing(
    train, forget_plugin_keys, tmp_path, caplog
):
    plugin = tmp_path / "fork.py"
    keys = dict.fromkeys(LATER_DEFAULTS, "mine")
    plugin.write_text(f"import detbench\ndetbench.add_config_keys({keys})\n")
    train({"OUTPUT_DIR": tmp_path / "plain"})
    train({"OUTPUT_DIR": tmp_path / "fork", "PLUGINS": plugin, "SOLVER.OPTIMIZER": "Lion"})
    assert "A plug-in adds SOLVER.OPTIMIZER" in caplog.text

    plain, fork = (torch.load(tmp_path / name / "model_final.pth") for name in ("plain", "fork"))
    assert fork["config"]["SOLVER"]["OPTIMIZER"] == "Lion"
    torch.testing.assert_close(fork["model"], plain["model"], rtol=0, atol=0)
    assert Predictor(tmp_path / "fork").classes == plain["classes"]
    forget_plugin_keys()
    assert Predictor(tmp_path / "fork").classes == plain["classes"]
