"""The Triton kernels: in the interpreter, compiled, and as operators."""

from collections import defaultdict
from unittest.mock import Mock

import pytest
import torch
from support.helpers import ROOT, python

from detbench.ops import kernels

triton = pytest.importorskip("triton")


def test_kernels_equal_their_references_in_the_interpreter():
    assert "kernels agree" in python(
        ROOT / "tests/support/scripts/interpret_kernels.py", env={"TRITON_INTERPRET": "1"}
    )


def compile_for_hopper(kernel, types, constants, warps):
    from triton.backends.compiler import GPUTarget

    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    source = triton.compiler.ASTSource(
        kernel, signature, dict(zip(kernel.arg_names[len(types) :], constants, strict=True))
    )
    return triton.compile(
        source, target=GPUTarget("cuda", 90, 32), options={"num_warps": warps}
    ).asm["cubin"]


def test_kernels_compile_to_gpu_code():
    """The interpreter accepts Python that the compiler does not."""
    from detbench.ops.kernels import triton_nms, triton_overlaps, triton_roi_align

    assert compile_for_hopper(triton_nms.mark_overlaps, ["*fp32", "*i32", "fp32"], [2048, 128], 4)
    assert compile_for_hopper(triton_nms.sweep, ["*i32", "*i8"], [2048], 1)
    for table, backward in [("*bf16", False), ("*fp32", True)]:
        types, constants = [table, "*fp32", "*i64", "*bf16"], [7, 2, 256, 256, backward]
        assert compile_for_hopper(triton_roi_align.visit_bin, types, constants, 1 + backward)
    types = ["*fp32", "*i8", "*i64", "*fp32", "*fp32", "*i64", "*i8", "*fp32", *["i32"] * 3, "fp32"]
    for mark in (False, True):
        assert compile_for_hopper(triton_overlaps.walk_objects, types, [1024, mark], 4)


def test_the_matchers_memory_does_not_grow_with_the_object_slots(monkeypatch):
    """All that the kernel writes to is allocated by the function that launches it."""
    from detbench.ops.kernels import triton_overlaps

    monkeypatch.setattr(triton_overlaps, "walk_objects", defaultdict(Mock))
    anchors, allocated = torch.zeros(1, 268_569, 4), []
    for slots in (8, 512):
        objects, valid = torch.zeros(8, slots, 4), torch.ones(8, slots, dtype=torch.bool)
        with torch.profiler.profile(profile_memory=True) as profile:
            triton_overlaps.best_overlaps(objects, valid, anchors, True)
        allocated.append(sum(max(x.self_cpu_memory_usage, 0) for x in profile.events()))
    assert 8 * 268_569 * 12 < allocated[0] < allocated[1] < 1.01 * allocated[0]


def test_operators_are_registered_soundly():
    table = torch.randn(30, 4, requires_grad=True)
    where = list(torch.rand(2, 3, 4) * 4), list(torch.tensor([0, 5, 6]).repeat(2, 3, 1))
    boxes = torch.rand(2, 9, 4).cumsum(-1)
    for operator, inputs in [
        (kernels.roi_align_forward, (table, *where, [2, 3], [2, 1])),
        (kernels.nms_mask, (boxes, boxes[..., 0] > 0.2, 0.5)),
        (kernels.best_overlaps, (boxes, boxes[..., 0] > 0.2, boxes[:1, :5], True)),
    ]:
        assert set(torch.library.opcheck(operator, inputs).values()) == {"SUCCESS"}
