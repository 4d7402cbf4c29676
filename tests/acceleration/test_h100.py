"""What Inductor makes of the training step for an H100. No GPU is needed."""

import json

import pytest
from support import driverless
from support.families import LEAN_VIT
from support.helpers import ROOT, TINY, everywhere, python, words

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not driverless.is_possible(), reason="needs CUDA's torch, no GPU"),
]


def test_the_step_is_one_graph_whose_kernels_assemble_and_hold_no_iou_matrix():
    images, side, slots = 2, 512, 512
    settings = everywhere("BN") | {"MODEL.RESNETS.NORM_FUNC": "FrozenBN"}
    shape = images, side, side, slots
    printed = python(
        "-m", "support.h100_compiler", TINY, *shape, *words(settings), cwd=ROOT / "tests"
    )

    forward, backward = json.loads(printed.splitlines()[-1])
    for own in (forward, backward):
        assert own["assembled_kernels"] > 20
        assert own["cpu_kernels"] == own["reads"] == 0
    assert forward["outside_calls"]["detbench.nms_mask.default"] == 1
    assert forward["outside_calls"]["detbench.roi_align_forward.default"] == 1
    assert backward["outside_calls"]["detbench.roi_align_backward.default"] == 1
    anchors = 3 * (side // 4) ** 2  # on the finest level alone
    iou_bytes = 4 * images * slots * anchors
    assert forward["allocated_bytes"] < iou_bytes / 4
    assert forward["largest_buffer_bytes"] < iou_bytes / 32


def test_the_lean_step_is_one_graph_without_its_body():
    shape = 2, 320, 448, 64
    printed = python(
        "-m", "support.h100_compiler", TINY, *shape, *words(LEAN_VIT), cwd=ROOT / "tests"
    )

    forward, backward = json.loads(printed.splitlines()[-1])
    for own in (forward, backward):
        assert own["assembled_kernels"] > 20
        assert own["cpu_kernels"] == own["reads"] == 0
    assert not any("attention" in name for name in forward["outside_calls"])
