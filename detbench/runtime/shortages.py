"""Turns a full disk, a failed file system or a lack of memory into a message with a remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from detbench.errors import TrainingError, first_line

_FILE_SYSTEM_FAILED = (errno.EIO, errno.ESTALE, errno.EROFS, errno.EACCES)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# On a CPU and on MPS, torch raises a plain RuntimeError with one of these.
_NO_MEMORY = ("allocate memory", "MPS backend out of memory", "Invalid buffer size")


@contextmanager
def shortages_explained() -> Iterator[None]:
    """Raise TrainingError in place of an exception that the machine caused. Others pass."""
    try:
        yield
    except (OSError, MemoryError, RuntimeError) as error:
        message = _explain_disk(error) if isinstance(error, OSError) else _explain_memory(error)
        if message is None:
            raise
        raise TrainingError(message).with_notes_of(error) from None


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _NO_MEMORY)


def _explain_disk(error: OSError) -> str | None:
    if error.errno in _FILE_SYSTEM_FAILED:
        return (
            f"The file system failed: {error}. Earlier checkpoints are intact. Repair that, "
            "then run the same command again."
        )
    if error.errno in _DISK_FULL:
        return (
            f"The disk that holds OUTPUT_DIR is full ({error.strerror}). Earlier checkpoints are "
            "intact. Free some space or lower SOLVER.KEEP_CHECKPOINTS, then run the same command "
            "again."
        )
    return None


def _explain_memory(error: MemoryError | RuntimeError) -> str | None:
    if is_out_of_memory(error):
        return (
            f"Out of memory: {first_line(error)[:200]} Earlier checkpoints are intact. For "
            "training, raise SOLVER.ACCUMULATION_STEPS, which keeps the batch, or lower "
            "INPUT.MIN_SIZE_TRAIN and MAX_SIZE_TRAIN. For evaluation, lower TEST.IMS_PER_BATCH."
        )
    return None
