"""Lets a CUDA build of torch keep tensors on a GPU, on a machine with no driver."""

import ctypes
import sys
from contextlib import contextmanager
from pathlib import Path

import torch

# Places among the virtual functions of an accelerator's hooks, which start with two destructors.
# ATen/detail/AcceleratorHooksInterface.h has their order.
IS_BUILT = 2
HAS_PRIMARY_CONTEXT = 4
_TABLE_HEADER = 2  # the offset to the top, and the type information
_TABLE_LENGTH = 80  # more entries than the class has


def is_possible():
    return sys.platform == "linux" and torch.version.cuda and not torch.cuda.is_available()


@contextmanager
def hooks_answering(accelerator, answers):
    """Make some virtual functions of the "CUDA" or "MPS" hooks return the given truth values."""
    library = ctypes.CDLL(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")
    name = f"get{accelerator}Hooks"
    get_hooks = library[f"_ZN2at6detail{len(name)}{name}Ev"]  # in at::detail
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks = get_hooks()
    real_table = hooks[0]

    header_bytes = _TABLE_HEADER * ctypes.sizeof(ctypes.c_void_p)
    table = (ctypes.c_void_p * _TABLE_LENGTH)()
    ctypes.memmove(table, real_table - header_bytes, ctypes.sizeof(table))
    callback = ctypes.CFUNCTYPE(ctypes.c_bool)
    always = {True: callback(lambda: True), False: callback(lambda: False)}
    for place, answer in answers.items():
        table[_TABLE_HEADER + place] = ctypes.cast(always[answer], ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + header_bytes
    try:
        yield
    finally:
        hooks[0] = real_table


@contextmanager
def tensors_made_on_the_cpu():
    """Otherwise `torch.tensor(x, device=...)` would copy before any mode sees it."""
    lifts_only_cpu = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        torch._C._set_only_lift_cpu_tensors(lifts_only_cpu)


@contextmanager
def cuda_without_a_driver():
    """Autograd asks the driver for a context before it runs a CUDA node. This answers yes."""
    torch._C._ensureCUDADeviceGuardSet()
    with hooks_answering("CUDA", {HAS_PRIMARY_CONTEXT: True}), tensors_made_on_the_cpu():
        yield


@contextmanager
def mps_in_place_of_cuda():
    """Make autograd take MPS for the accelerator that torch was built with."""
    with (
        hooks_answering("CUDA", {IS_BUILT: False}),
        hooks_answering("MPS", {IS_BUILT: True, HAS_PRIMARY_CONTEXT: True}),
        tensors_made_on_the_cpu(),
    ):
        yield
