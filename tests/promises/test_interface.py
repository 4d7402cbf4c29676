"""Every documented name of a release must still be there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "interface_0.1.0.json").read_text())


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    """Describe this checkout in a process of its own, where no test has registered anything."""
    file = tmp_path_factory.mktemp("interface") / "current.json"
    path = os.pathsep.join([str(HERE.parents[1]), str(HERE.parent)])
    command = [sys.executable, "-m", "support.interface", str(file)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
    return json.loads(file.read_text())


def test_nothing_of_the_first_release_is_gone_or_changed(current):
    lost = {part: sorted(set(facts) - set(current[part])) for part, facts in RELEASED.items()}
    assert lost == {part: [] for part in RELEASED}
