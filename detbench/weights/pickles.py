"""Reads Caffe2's pickles and torch's first format, admitting only arrays and containers."""

import codecs
import pickle
import struct
import tarfile
from collections import OrderedDict
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor


class ForbiddenGlobal(pickle.UnpicklingError):
    """The pickle names a class or a function that is not allowed."""


def _latin1(text: str, encoding: str) -> bytes:
    """Stand in for `_codecs.encode`, with which Python 3 writes bytes in protocol 2."""
    if codecs.lookup(encoding).name != "iso8859-1":
        raise ForbiddenGlobal(f"the codec {encoding}")
    return text.encode("latin1")


def _numeric_dtype(*args: Any) -> np.dtype[Any]:
    """Stand in for `numpy.dtype`, and allow only booleans, integers and floats."""
    dtype = np.dtype(*args)
    if dtype.kind not in "biuf":  # Object arrays hold pointers.
        raise ForbiddenGlobal(f"numpy.dtype({dtype})")
    return dtype


def _empty_array(*_: Any) -> np.ndarray:
    """Stand in for numpy's `_reconstruct`. The pickle then sets the shape, dtype and values."""
    return np.empty(0, np.int8)


def _rebuilder(value: Any, *, protocol: int) -> Any:
    """Return the function that numpy pickles a value with, wherever this version keeps it."""
    return value.__reduce_ex__(protocol)[0]


_NUMPY_GLOBALS = {
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": _latin1,
    "numpy.ndarray": object(),  # Only ever passed to _reconstruct, and never called.
    "numpy.dtype": _numeric_dtype,
    "numpy.core.multiarray._reconstruct": _empty_array,
    "numpy.core.multiarray.scalar": _rebuilder(np.float32(0), protocol=2),
    "numpy.core.numeric._frombuffer": _rebuilder(np.zeros(1), protocol=5),
}


class _OldParameter:
    """Stands in for the Parameter and Variable of torch 0.3 and before."""

    def __init__(self, data: Any = None, *_: Any) -> None:
        self.data = data

    def __setstate__(self, state: Any) -> None:
        self.data = state["data"] if isinstance(state, dict) else state[0]


def _torch_globals() -> dict[str, Any]:
    """Return what torch's first format may name. A storage or tensor class loads as its dtype."""
    allowed: dict[str, Any] = {
        "collections.OrderedDict": OrderedDict,
        "torch.nn.parameter.Parameter": _OldParameter,
        "torch.autograd.variable.Variable": _OldParameter,
    }
    dtypes = {"Float": "<f4", "Double": "<f8", "Half": "<f2", "Long": "<i8", "Int": "<i4"}
    for package in ("torch", "torch.cuda"):
        for name, code in dtypes.items():
            allowed[f"{package}.{name}Storage"] = np.dtype(code)
            allowed[f"{package}.{name}Tensor"] = np.dtype(code)
    return allowed


_TORCH_GLOBALS = _torch_globals()


class _RestrictedUnpickler(pickle.Unpickler):
    """Takes globals only from `allowed`, and persistent ids only from `tensors`."""

    def __init__(
        self, file: IO[bytes], allowed: dict[str, Any], tensors: dict[int, Tensor] | None = None
    ) -> None:
        super().__init__(file, encoding="latin1")  # latin1 reads Python 2's byte strings.
        self._allowed = allowed
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy._core.", "numpy.core.")  # as NumPy 1 spells it
        if key not in self._allowed:
            raise ForbiddenGlobal(f"{module}.{name}")
        return self._allowed[key]

    def persistent_load(self, key: Any) -> Any:
        if self._tensors is None:
            return super().persistent_load(key)
        return self._tensors[int(key)]


def load_numpy_pickle(file: IO[bytes]) -> Any:
    """Read a pickle of numeric arrays in builtin containers, as Caffe2 and detectron2 write."""
    return _RestrictedUnpickler(file, _NUMPY_GLOBALS).load()


def load_torch_tar(archive: tarfile.TarFile) -> dict[str, Any]:
    """Read a state dict in the tar format of resnet50-19c8e357.pth, which `weights_only` refuses.

    The member `storages` holds flat arrays, `tensors` strided views of them, and `pickle` the
    dict, which refers to both by key. Nothing is extracted to the disk.
    """
    tensors = _read_storages(_open_member(archive, "storages"))
    _add_tensors(_open_member(archive, "tensors"), tensors)
    state = _RestrictedUnpickler(_open_member(archive, "pickle"), _TORCH_GLOBALS, tensors).load()
    return {
        name: value.data if isinstance(value, _OldParameter) else value
        for name, value in state.items()
    }


def _read_storages(file: IO[bytes]) -> dict[int, Tensor]:
    """Read a count, that many arrays, and then a list of storages that are slices of them."""
    storages: dict[int, Tensor] = {}
    for _ in range(_next_pickle(file)):
        key, _, dtype = _next_pickle(file)
        (length,) = _read_int64s(file, 1)
        values = np.frombuffer(file.read(length * dtype.itemsize), dtype, length)
        storages[key] = torch.from_numpy(values.copy())
    for key, root_key, offset, length in _next_pickle(file):
        storages[key] = storages[root_key][offset : offset + length].clone()
    return storages


def _add_tensors(file: IO[bytes], tensors: dict[int, Tensor]) -> None:
    """Read a count and that many views of the storages in `tensors`, and add them to it."""
    for _ in range(_next_pickle(file)):
        key, storage_key, _ = _next_pickle(file)
        (ndim,) = struct.unpack("<i4x", file.read(8))
        shape = _read_int64s(file, ndim)
        strides = _read_int64s(file, ndim)
        (offset,) = _read_int64s(file, 1)
        tensors[key] = tensors[storage_key].as_strided(shape, strides, offset)


def _open_member(archive: tarfile.TarFile, name: str) -> IO[bytes]:
    file = archive.extractfile(name)
    if file is None:
        raise ValueError(f"the archive's {name} is not a file")
    return file


def _next_pickle(file: IO[bytes]) -> Any:
    return _RestrictedUnpickler(file, _TORCH_GLOBALS).load()


def _read_int64s(file: IO[bytes], count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}q", file.read(8 * count))
