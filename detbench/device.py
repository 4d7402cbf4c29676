"""Picks the device and the precision."""

import re
import sys

import torch

from detbench import distributed
from detbench.errors import InputError


def choose_device(setting: str) -> torch.device:
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    match = re.fullmatch(r"auto|cuda(?::(\d+))?", setting)
    if match is None:
        raise InputError(f"MODEL.DEVICE is {setting!r}. Use auto, cpu, cuda or cuda:N.")
    if not torch.cuda.is_available():
        cause = "it finds no GPU" if torch.version.cuda else "it was built without CUDA"
        raise InputError(
            f"MODEL.DEVICE is {setting!r}, but torch {torch.__version__} cannot use CUDA: {cause}. "
            "Set MODEL.DEVICE cpu or auto, or check the driver and CUDA_VISIBLE_DEVICES."
        )
    index, count = int(match[1] or 0) + distributed.local_rank(), torch.cuda.device_count()
    if index >= count:
        raise InputError(
            f"This process would use GPU {index}, but the machine shows {count}, numbered from 0. "
            "Start at most one process per GPU, or correct MODEL.DEVICE."
        )
    return torch.device("cuda", index)


def choose_dtype(setting: str, device: torch.device) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if setting == "auto":
        return torch.bfloat16 if has_bf16 else torch.float32
    if setting == "bfloat16" and device.type == "cuda" and not has_bf16:
        raise InputError("DTYPE is bfloat16, which this GPU lacks. Use float16 or float32.")
    return getattr(torch, setting)


def forget_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory_mib(device: torch.device) -> float:
    """Return the most memory allocated on a GPU or, on a CPU, held by this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    try:
        import resource
    except ImportError:  # Windows
        return 0
    per_mib = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / per_mib
