"""Opens a weights file by its content, and never runs code from it."""

import json
import pickle
import re
import tarfile
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from detbench.errors import InputError, first_line
from detbench.weights.pickles import ForbiddenGlobal, load_numpy_pickle, load_torch_tar

# The first bytes of a file tell its container. This many hold the header of a tar archive.
_HEADER_BYTES = 512
# torch's files before 1.6 start with a pickle of this number.
_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]")
_MAX_CAUSE_LENGTH = 120
_FETCH_AGAIN = "If it is the right file, download or copy it again."


class DamagedFile(InputError):
    """A file cannot be parsed. A run that resumes then tries the checkpoint before it."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(
            f"{path} is truncated, damaged or not a weights file ({cause}). {_FETCH_AGAIN}"
        )
        self.cause = cause


def open_container(path: Path) -> Any:
    """Return what was saved in a torch, safetensors or pickle file, usually a dict."""
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a readable file.") from None
    _refuse_common_mistakes(path, header)
    try:
        return _load(path, header)
    except ForbiddenGlobal as error:
        raise InputError(
            f"{path} names the Python object {error}, and loading it could run code. If you trust "
            "the file, open it yourself and save only its tensors."
        ) from None
    except Exception as error:  # A damaged file can make any of these readers raise anything.
        first_sentence = first_line(error).split(". ")[0]
        raise DamagedFile(path, first_sentence[:_MAX_CAUSE_LENGTH]) from None


def _refuse_common_mistakes(path: Path, header: bytes) -> None:
    if not header:
        raise DamagedFile(path, "it is empty")
    # The length that starts a safetensors file can happen to look like a tag.
    if _HTML_START.match(header) and not _has_json_after_length(header):
        raise InputError(f"{path} is an HTML page, not weights: a download failed. {_FETCH_AGAIN}")
    if header.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if path.name == "last_checkpoint":
        raise InputError(f"{path} only names a checkpoint. Give the .pth file that it names.")


def _has_json_after_length(header: bytes) -> bool:
    """Tell whether a file starts as safetensors do: an 8-byte length, then a JSON object."""
    return header[8:9] == b"{"


def _load(path: Path, header: bytes) -> Any:
    is_zip = header.startswith(b"PK")
    if is_zip or _TORCH_MAGIC in header[:32]:
        return _load_torch(path)
    length_is_plausible = header[4:8] == bytes(4)  # under 4 GiB
    if _has_json_after_length(header) and length_is_plausible:
        return _load_safetensors(path)
    is_tar = header[257:262] == b"ustar"
    if is_tar:
        with tarfile.open(path, "r:") as archive:
            return load_torch_tar(archive)
    with path.open("rb") as file:
        return load_numpy_pickle(file)


def _load_torch(path: Path) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if match := re.search(r"GLOBAL (\S+)", str(error)):
            raise ForbiddenGlobal(match[1]) from None
        raise


def _load_safetensors(path: Path) -> dict[str, Any]:
    """Return the tensors or, for a file that detbench exported, the checkpoint around them."""
    content = path.read_bytes()  # The library cannot open a path that is not valid UTF-8.
    tensors = dict(sorted(safetensors.torch.load(content).items()))
    header_end = 8 + int.from_bytes(content[:8], "little")
    metadata = json.loads(content[8:header_end]).get("__metadata__") or {}
    if checkpoint_json := metadata.get("detbench"):
        return json.loads(checkpoint_json) | {"model": tensors}
    return tensors
