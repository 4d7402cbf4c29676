"""Opens a weights file by its content, and never runs code from it."""

import json
import pickle
import re
import tarfile
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from detbench.errors import InputError, first_line
from detbench.weights.pickles import ForbiddenGlobal, load_numpy_pickle, load_torch_tar

_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # opens torch's files before 1.6
_AGAIN = "If it is the right file, download or copy it again."


class DamagedFile(InputError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is truncated, damaged or not a weights file ({cause}). {_AGAIN}")
        self.cause = cause


def open_container(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            head = file.read(512)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a readable file.") from None
    if not head:
        raise DamagedFile(path, "it is empty")
    if re.match(rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]", head) and head[8:9] != b"{":
        raise InputError(f"{path} is an HTML page, not weights: a download failed. {_AGAIN}")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if path.name == "last_checkpoint":
        raise InputError(f"{path} only names a checkpoint. Give the .pth file that it names.")
    try:
        return _open(path, head)
    except ForbiddenGlobal as error:
        raise InputError(
            f"{path} names the Python object {error}, and loading it could run code. If you trust "
            "the file, open it yourself and save only its tensors."
        ) from None
    except Exception as error:  # A damaged file can make any of these readers raise anything.
        raise DamagedFile(path, first_line(error).split(". ")[0][:120]) from None


def _open(path: Path, head: bytes) -> Any:
    if head.startswith(b"PK") or _TORCH_MAGIC in head[:32]:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected pickle protocol")
                return torch.load(path, "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if named := re.search(r"GLOBAL (\S+)", str(error)):
                raise ForbiddenGlobal(named[1]) from None
            raise
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        with safe_open(path, "pt") as header:
            ours = (header.metadata() or {}).get("detbench")
        return json.loads(ours) | {"model": load_file(path)} if ours else load_file(path)
    if head[257:262] == b"ustar":
        with tarfile.open(path, "r:") as archive:
            return load_torch_tar(archive)
    with path.open("rb") as file:
        return load_numpy_pickle(file)
