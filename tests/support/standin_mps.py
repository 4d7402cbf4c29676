"""A stand-in for Apple's GPU, on which the real commands take their MPS branches.

Its tensors say that they are on `mps:0`, and compute on the CPU. It raises on:

- float64, and a copy from the device into float64, which torch 2.14 silently skips;
- an operator without an MPS kernel, by the table of operators that torch ships;
- operands on two devices, or a second thread;
- an upload that does not wait, and so may read memory that has changed since;
- a convolution, norm or pooling whose input or weight is channels last.

It runs none of Apple's kernels, so it cannot show their results, speed or memory.
"""

import ctypes
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from support.driverless import mps_in_place_of_cuda
from support.standin_gpu import OnGpu, StandIn, _follow_shape, _host_of, _place, _tensors

MPS = torch.device("mps", 0)
_GUARD = """
#include <c10/core/impl/FakeGuardImpl.h>
C10_REGISTER_GUARD_IMPL(MPS, c10::impl::FakeGuardImpl<c10::DeviceType::MPS>);
"""
# What torchvision/csrc/ops/mps registers, of the operators that detbench could call.
_TORCHVISION = {"nms", "roi_align", "_roi_align_backward", "deform_conv2d"}
_SENSITIVE_TO_LAYOUT = {
    "convolution",
    "max_pool2d_with_indices",
    "native_batch_norm",
    "native_group_norm",
}


class OnMps(OnGpu):
    DEVICE = MPS


@cache
def _operators_with_kernels():
    """Return the names of torch's operators that have an MPS kernel, or are made of others."""
    file = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    table = {x["func"].partition("(")[0]: x for x in yaml.load(file.read_text(), yaml.CSafeLoader)}

    def has_kernel(entry):
        keys = {key for group in entry.get("dispatch", ()) for key in group.split(", ")}
        if "MPS" in keys or any(key.startswith("Composite") for key in keys):
            return True
        if "structured_delegate" in entry:
            return has_kernel(table[entry["structured_delegate"]])
        return not keys

    return {name for name, entry in table.items() if has_kernel(entry)}


def has_kernel(operator):
    namespace, name = operator.name().split("::")
    if namespace == "aten":
        return name in _operators_with_kernels()
    return namespace == "torchvision" and name in _TORCHVISION


def _is_channels_last(tensor):
    return tensor.dim() == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous()


class StandInMps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()  # the names of those that have run on the device
        self.refuses_channels_last = True  # which is slow there, and has been wrong
        self.faults = {}  # by operator: a function that spoils its result, or raises

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return self.run(operator, args, kwargs or {})

    def run(self, operator, args, kwargs):
        name = operator.overloadpacket.__name__
        on_device = [x for x in _tensors((args, kwargs)) if isinstance(x, OnMps)]
        target = kwargs.get("device")
        if not on_device and not (target and target.type == "mps"):
            return operator(*args, **kwargs)
        self._check(operator, args, kwargs)
        self.operators.add(name)

        host_args, host_kwargs = tree_map(_host_of, (args, kwargs))
        if target:
            host_kwargs["device"] = torch.device("cpu")
        result = self.faults.get(name, lambda x: x)(operator(*host_args, **host_kwargs))
        if any(x.dtype == torch.float64 for x in _tensors(result)):
            raise TypeError(f"MPS lacks float64, which {operator} gives at {_place()}")
        if torch.Tag.inplace_view in operator.tags:
            _follow_shape(on_device[0])
        is_download = (
            not isinstance(args[0], OnMps) if name == "copy_" else target and target.type == "cpu"
        )
        if is_download:
            return result
        return OnMps.wrap(result, operands=on_device)

    def _check(self, operator, args, kwargs):
        name = operator.overloadpacket.__name__
        tensors = _tensors((args, kwargs))
        on_host = [x for x in tensors if not isinstance(x, OnMps)]
        may_mix = name in ("_to_copy", "copy_") or ("index" in name and isinstance(args[0], OnMps))
        problems = {
            "has no MPS kernel": not has_kernel(operator),
            "runs in a second thread": threading.current_thread() is not threading.main_thread(),
            "mixes mps:0 and cpu": not may_mix and any(x.dim() for x in on_host),
            "does not wait": name in ("_to_copy", "copy_")
            and (kwargs.get("non_blocking") or args[2:] == (True,)),
            "gets channels last": self.refuses_channels_last
            and name in _SENSITIVE_TO_LAYOUT
            and any(map(_is_channels_last, tensors)),
        }
        for problem, is_present in problems.items():
            if is_present:
                raise RuntimeError(f"{operator} {problem}, at {_place()}")


@cache
def _register_device_guard():
    """Give MPS a device guard, without which this build of torch refuses its tensors."""
    root = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/guard.so"
        build = ["g++", "-std=c++20", "-shared", "-fPIC", "-xc++", "-", "-o", library]
        torch_files = [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10"]
        subprocess.run(build + torch_files, input=_GUARD, text=True, check=True)
        return ctypes.CDLL(library)


def _attention(*args, **kwargs):
    """Compute attention from plain operators, as MPS does when it trains."""
    return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]


@contextmanager
def _inference_mode(mode=True, *, real=torch.inference_mode):
    """Leaving inference mode turns autograd's threads back on, and it has none for this device."""
    with real(mode), torch.autograd.set_multithreading_enabled(False):
        yield


@contextmanager
def stand_in_mps():
    """Make `mps:0` exist. It needs g++, and what `driverless.is_possible` asks for."""
    device = StandInMps()
    replacements = {
        "driver_allocated_memory": lambda: 0,
        "get_rng_state": lambda *_: None,
        "set_rng_state": lambda *_: None,
    }
    _register_device_guard()
    with pytest.MonkeyPatch.context() as patch, mps_in_place_of_cuda():
        for name, replacement in replacements.items():
            patch.setattr(torch.mps, name, replacement)
        patch.setattr(torch.backends.mps, "is_available", lambda: True)
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", _attention)
        patch.setattr(torch, "inference_mode", _inference_mode)
        patch.setattr(StandIn, "active", device)
        patch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
        with torch.autograd.set_multithreading_enabled(False), device:
            yield device
