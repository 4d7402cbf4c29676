"""A seed must keep giving the weights, batches and losses that it gave before."""

import json
from pathlib import Path

import pytest
from support.recording import MODES, SETTINGS, draw_data, record

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", SETTINGS)
def test_a_seeded_run_is_as_recorded(family, mode, tmp_path):
    found = record(family, mode, draw_data(tmp_path), tmp_path / "run")
    expected = RECORDED[f"{family}, {mode}"]
    assert found["tensor_names"] == expected["tensor_names"]
    assert found["seeds"] == expected["seeds"]
    # Another CPU rounds otherwise, so the checksums under `exact` are not compared here.
    assert found["weights"] == pytest.approx(expected["weights"], abs=1e-3)
    assert found["batches"] == pytest.approx(expected["batches"], abs=1e-3)
    for losses, recorded in zip(found["losses"], expected["losses"], strict=True):
        assert losses == pytest.approx(recorded, rel=1e-3, abs=1e-5)
