"""Reads Caffe2's pickles and torch's first format, admitting only arrays and containers."""

import codecs
import pickle
import struct
import tarfile
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor


class ForbiddenGlobal(pickle.UnpicklingError):
    """The pickle names something that is not on the list."""


def _latin1(text: str, encoding: str) -> bytes:
    """Stand in for `_codecs.encode`, with which Python 3 writes bytes in protocol 2."""
    if codecs.lookup(encoding).name != "iso8859-1":
        raise ForbiddenGlobal(f"the codec {encoding}")
    return text.encode("latin1")


def _dtype(*args: Any) -> np.dtype[Any]:
    dtype = np.dtype(*args)
    if dtype.kind not in "biuf":  # Object arrays hold pointers.
        raise ForbiddenGlobal(f"numpy.dtype({dtype})")
    return dtype


def _rebuilder(value: Any, protocol: int) -> Any:
    """Return the function that numpy pickles a value with, wherever this version keeps it."""
    return value.__reduce_ex__(protocol)[0]


_NUMPY = {
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": _latin1,
    "numpy.ndarray": object(),  # Only ever passed to _reconstruct, and never called.
    "numpy.dtype": _dtype,
    "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0, np.int8),
    "numpy.core.multiarray.scalar": _rebuilder(np.float32(0), 2),
    "numpy.core.numeric._frombuffer": _rebuilder(np.zeros(1), 5),
}


class _OldParameter:
    """Stands in for the Parameter and Variable of torch 0.3 and before."""

    def __init__(self, data: Any = None, *_: Any) -> None:
        self.data = data

    def __setstate__(self, state: Any) -> None:
        self.data = state["data"] if isinstance(state, dict) else state[0]


_ELEMENTS = {"Float": "<f4", "Double": "<f8", "Half": "<f2", "Long": "<i8", "Int": "<i4"}
_TORCH = {
    "collections.OrderedDict": OrderedDict,
    "torch.nn.parameter.Parameter": _OldParameter,
    "torch.autograd.variable.Variable": _OldParameter,
    **{
        f"{package}.{name}{kind}": np.dtype(code)
        for package in ("torch", "torch.cuda")
        for name, code in _ELEMENTS.items()
        for kind in ("Storage", "Tensor")
    },
}


def _load(
    file: IO[bytes], allowed: dict[str, Any], lookup: Callable[[Any], Any] | None = None
) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            key = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
            if key not in allowed:
                raise ForbiddenGlobal(f"{module}.{name}")
            return allowed[key]

        def persistent_load(self, key: Any) -> Any:
            return lookup(key) if lookup else super().persistent_load(key)

    return Unpickler(file, encoding="latin1").load()  # latin1 reads Python 2's byte strings.


def load_numpy_pickle(file: IO[bytes]) -> Any:
    return _load(file, _NUMPY)


def load_torch_tar(archive: tarfile.TarFile) -> dict[str, Any]:
    """Read a state dict in the tar format of resnet50-19c8e357.pth, which `weights_only` refuses.

    `storages` holds counted runs of numbers, `tensors` strided views of them, and `pickle` the
    dict, which refers to the tensors by key. Nothing is extracted to the disk.
    """

    def member(name: str) -> IO[bytes]:
        if (file := archive.extractfile(name)) is None:
            raise ValueError(f"the archive's {name} is not a file")
        return file

    def integers(file: IO[bytes], count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}q", file.read(8 * count))

    objects: dict[int, Tensor] = {}
    file = member("storages")
    for _ in range(_load(file, _TORCH)):
        key, _, dtype = _load(file, _TORCH)
        (length,) = integers(file, 1)
        values = np.frombuffer(file.read(length * dtype.itemsize), dtype, length)
        objects[key] = torch.from_numpy(values.copy())
    for key, root, offset, length in _load(file, _TORCH):
        objects[key] = objects[root][offset : offset + length].clone()
    file = member("tensors")
    for _ in range(_load(file, _TORCH)):
        key, storage, _ = _load(file, _TORCH)
        (axes,) = struct.unpack("<i4x", file.read(8))
        shape, strides, (offset,) = integers(file, axes), integers(file, axes), integers(file, 1)
        objects[key] = objects[storage].as_strided(shape, strides, offset)
    state = _load(member("pickle"), _TORCH, lambda key: objects[int(key)])
    return {name: x.data if isinstance(x, _OldParameter) else x for name, x in state.items()}
