"""Compiles the fast training step for an H100, on a machine without a GPU. Nothing is run.

Dynamo, AOTAutograd and Inductor work on fake CUDA tensors under bf16 autocast, and Triton assembles
every kernel that they write. It prints what each pass holds, as JSON. It patches torch for good,
so it needs a process of its own. In the tests' folder:

    python -m support.h100_compiler CONFIG BATCH HEIGHT WIDTH SLOTS [KEY VALUE ...]
"""

import argparse
import json
import math
import re
from collections import Counter
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import detbench
from detbench.data.training_set import BITMAP_SIDE
from detbench.ops.modes import FAST
from detbench.structures import Batch
from detbench.training.losses import compute_losses
from support.driverless import cuda_without_a_driver

H100 = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    gcnArchName="",
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)
_KERNEL = re.compile(r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str", re.DOTALL)
_ALLOCATION = re.compile(r"empty_strided_cuda\(\(([\d, ]*)\), \([\d, ]*\), torch\.(\w+)\)")
_OUTSIDE_CALL = re.compile(r"^[^#\n]*?(?:extern_kernels|torch\.ops)\.([\w.]+)\(", re.MULTILINE)


class _Compiled(BaseException):
    """Ends the compilation before its result would run. Dynamo lets it through."""


def _nothing(*_, **__):
    return None


def pretend_to_have_an_h100():
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config
    from torch._inductor.fx_passes import fuse_attention
    from torch._inductor.runtime import triton_helpers
    from torch._prims_common import suggest_memory_format
    from torch._subclasses import fake_tensor

    answers = {
        "_exchange_device": 0,
        "_get_device_properties": H100,
        "_lazy_init": None,
        "_maybe_exchange_device": 0,
        "current_device": 0,
        "device_count": 1,
        "get_device_capability": (H100.major, H100.minor),
        "get_rng_state": torch.get_rng_state(),
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "set_device": None,
        "set_rng_state": None,
        "synchronize": None,
    }
    for name, answer in answers.items():
        function = partial(lambda answer, *_, **__: answer, answer)
        setattr(torch.cuda, name, function)
        if name in vars(CudaInterface):  # It holds copies of the real functions.
            setattr(CudaInterface, name, staticmethod(function))
    target = GPUTarget("cuda", 10 * H100.major + H100.minor, H100.warp_size)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)

    def cudnn_layout(x, weight, _):
        layouts = suggest_memory_format(x), suggest_memory_format(weight)
        return torch.channels_last if torch.channels_last in layouts else torch.contiguous_format

    torch._C._select_conv_backend = lambda *_, **__: torch._C._ConvBackend.Cudnn
    torch._C._conv_determine_backend_memory_format = cudnn_layout
    # Each of these would run something on the device.
    fake_tensor.init_gpu_context = _nothing
    fuse_attention._sfdp_init = _nothing
    triton_helpers.set_driver_to_gpu = _nothing
    config.shape_padding = False
    config.joint_graph_constant_folding = False
    config.force_disable_caches = True
    config.compile_threads = 1
    torch._functorch.config.force_non_lazy_backward_lowering = True


def describe(code):
    """Assemble the kernels in one pass's generated code, and count what it does."""
    from torch._inductor.codecache import PyCodeCache

    assembled = 0
    kernels = _KERNEL.findall(code)
    for name, source in kernels:
        tuner = getattr(PyCodeCache.load(source), name)
        tuner._precompile_config(tuner.configs[0])
        assembled += 1
    body = code[code.index("def call(") :]
    buffers = [
        math.prod(map(int, re.findall(r"\d+", shape))) * getattr(torch, dtype).itemsize
        for shape, dtype in _ALLOCATION.findall(body)
    ]
    return {
        "assembled_kernels": assembled,
        "launches": body.count(".run("),
        "cpu_kernels": code.count("cpp_fused"),
        "reads": body.count(".item()"),
        "outside_calls": Counter(_OUTSIDE_CALL.findall(body)),
        "largest_buffer_bytes": max(buffers),
        "allocated_bytes": sum(buffers),
    }


def compile_step(model, images, height, width, slots):
    """Return a description of each graph that Inductor gets: one forward, and one backward."""
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.graph import GraphLowering
    from torch._subclasses import FakeTensorMode

    passes = []

    def describe_instead_of_loading(graph):
        passes.append(describe(graph.codegen()[0].value))
        return SimpleNamespace(call=_nothing, key=str(len(passes)), __file__=__file__)

    def backend(graph, inputs):
        compile_fx(graph, inputs)
        raise _Compiled

    GraphLowering.compile_to_module = describe_instead_of_loading
    with FakeTensorMode(allow_non_fake_inputs=True):
        _move_to_fake_gpu(model)
        batch = _fake_batch(images, height, width, slots)
        if getattr(model.backbone, "has_frozen_body", False):
            length = sum(model.backbone.map_lengths((height, width)))
            features = torch.empty(images, length, dtype=torch.float16, device="cuda:0")
            batch = batch._replace(body_features=features)
    step = partial(compute_losses, model, mode=FAST)
    with suppress(_Compiled), torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        torch.compile(step, backend=backend, fullgraph=True, dynamic=False)(batch)
    return passes


def _move_to_fake_gpu(model):
    def moved(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0")

    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            module._parameters[name] = torch.nn.Parameter(moved(parameter), parameter.requires_grad)
        for name, buffer in list(module.named_buffers(recurse=False)):
            module._buffers[name] = moved(buffer)


def _fake_batch(images, height, width, slots):
    def new(dtype, *shape):
        return torch.empty(images, *shape, dtype=dtype, device="cuda:0")

    return Batch(
        images=new(torch.uint8, height, width, 3),
        sizes=new(torch.int64, 2),
        seeds=new(torch.int64),
        boxes=new(torch.float32, slots, 4),
        labels=new(torch.int64, slots),
        valid=new(torch.bool, slots),
        masks=new(torch.bool, slots, BITMAP_SIDE, BITMAP_SIDE),
        mask_windows=new(torch.float32, slots, 4),
        keypoints=new(torch.float32, slots, 17, 3),
        fields=new(torch.float64, slots, 0),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("shape", type=int, nargs=4, help="batch, height, width and object slots")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    model = detbench.build_model(detbench.load_config(args.config, args.overrides)).train()
    with cuda_without_a_driver():
        pretend_to_have_an_h100()
        print(json.dumps(compile_step(model, *args.shape)))


if __name__ == "__main__":
    main()
