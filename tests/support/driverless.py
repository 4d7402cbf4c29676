"""Lets a CUDA build of torch keep tensors on `cuda:0`, on a machine with no driver."""

import ctypes
import sys
from contextlib import contextmanager
from pathlib import Path

import torch

# The virtual functions of at::CUDAHooksInterface start with two destructors, isBuilt and
# isAvailable. ATen/detail/AcceleratorHooksInterface.h has their order.
_HAS_PRIMARY_CONTEXT = 4
_TABLE_HEADER = 2  # the offset to the top, and the type information
_TABLE_LENGTH = 80  # more entries than the class has


def is_possible():
    return sys.platform == "linux" and torch.version.cuda and not torch.cuda.is_available()


@contextmanager
def cuda_without_a_driver():
    """Autograd asks the driver for a context before it runs a CUDA node. This answers yes."""
    torch._C._ensureCUDADeviceGuardSet()
    library = ctypes.CDLL(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")
    get_hooks = library._ZN2at6detail12getCUDAHooksEv  # at::detail::getCUDAHooks()
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks = get_hooks()
    real_table = hooks[0]

    header_bytes = _TABLE_HEADER * ctypes.sizeof(ctypes.c_void_p)
    table = (ctypes.c_void_p * _TABLE_LENGTH)()
    ctypes.memmove(table, real_table - header_bytes, ctypes.sizeof(table))
    always_true = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    table[_TABLE_HEADER + _HAS_PRIMARY_CONTEXT] = ctypes.cast(always_true, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + header_bytes
    # Otherwise `torch.tensor(x, device="cuda")` would copy before any mode sees it.
    lifts_only_cpu = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        torch._C._set_only_lift_cpu_tensors(lifts_only_cpu)
        hooks[0] = real_table
