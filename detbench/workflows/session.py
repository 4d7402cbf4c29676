"""What surrounds every command that runs a model: its log, its device and the other ranks."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from typing import NamedTuple

import torch
import torch.distributed as dist

from detbench import distributed
from detbench.assembly.resolve import resolve
from detbench.config.node import Config
from detbench.console import Transcript, log, transcript
from detbench.errors import DetbenchError, InputError, TrainingError, first_line
from detbench.runtime.cores import share_of_cores
from detbench.runtime.device import DevicePolicy, choose_device, policy_for
from detbench.runtime.watchdog import Watchdog
from detbench.workflows.agreement import check_same_config

_sessions = count()  # A launcher's store outlives a session, so each needs its own keys.


class Session(NamedTuple):
    cfg: Config  # resolved
    policy: DevicePolicy
    transcript: Transcript


@contextmanager
def open_session(cfg: Config, *, log_to_stderr: bool = False) -> Iterator[Session]:
    with transcript(to_stderr=log_to_stderr) as record:
        try:
            cfg = resolve(cfg)
            policy = policy_for(choose_device(cfg.MODEL.DEVICE))
            with _ranks_joined(policy, cfg.DISTRIBUTED.TIMEOUT), _shortages_explained():
                check_same_config(cfg)
                workers = policy.loader_workers(share_of_cores())
                yield Session(cfg.deriving({"DATALOADER.NUM_WORKERS": workers}), policy, record)
        except DetbenchError as error:
            with suppress(OSError):  # The disk may be what failed.
                log.error(error, extra={"file_only": True})
            raise


@contextmanager
def _ranks_joined(policy: DevicePolicy, seconds: float) -> Iterator[None]:
    """Join the launcher's other processes, unless there are none or the caller already has."""
    device = policy.device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # The backend's own limit is only a backstop: the watchdog's comes first, and says more.
    timeout = timedelta(seconds=seconds + 30)
    if distributed.is_active() or distributed.world_size() == 1:
        distributed.open_host_group(timeout)
        yield
        return
    prefix = f"detbench/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_sessions)}"
    store = dist.PrefixStore(prefix, _rendezvous(timeout))
    watchdog = Watchdog(store.clone(), seconds)
    try:
        rank, ranks = distributed.rank(), distributed.world_size()
        if rank == 0:
            store.set("device", device.type)
        if (first := store.get("device").decode()) != device.type:
            raise InputError(
                f"Rank 0 runs on {first}, but rank {rank} on {device.type}. Check each node's "
                "GPUs, or set MODEL.DEVICE."
            )
        dist.init_process_group(
            policy.backend, timeout=timeout, store=store, rank=rank, world_size=ranks
        )
        distributed.open_host_group(timeout)
        yield
        distributed.barrier()
    except BaseException as error:
        # gloo raises a bare RuntimeError when a peer has hung up.
        cause = watchdog.explain() if isinstance(error, RuntimeError) else None
        watchdog.announce(cause or error)
        if cause:
            raise cause from None
        raise
    finally:
        watchdog.stop()
    dist.destroy_process_group()  # Not after a failure: NCCL would wait for the other ranks.


def _rendezvous(timeout: timedelta) -> dist.Store:
    try:
        return next(dist.rendezvous("env://", timeout=timeout))[0]
    except (ValueError, dist.DistError) as error:
        raise InputError(
            f"WORLD_SIZE is {distributed.world_size()}, but the processes could not meet: "
            f"{first_line(error)} Start them with `detbench train --nproc N` or torchrun, and "
            "check that all nodes reach MASTER_ADDR and that MASTER_PORT is free."
        ) from None


@contextmanager
def _shortages_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EIO, errno.ESTALE, errno.EROFS, errno.EACCES):
            raise TrainingError(
                f"The file system failed: {error}. Earlier checkpoints are intact. Repair that, "
                "then run the same command again."
            ) from None
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise TrainingError(
            f"The disk that holds OUTPUT_DIR is full ({error.strerror}). Earlier checkpoints are "
            "intact. Free some space or lower SOLVER.KEEP_CHECKPOINTS, then run the same command "
            "again."
        ) from None
    except (MemoryError, RuntimeError) as error:
        text = str(error)
        if "DataLoader worker" in text and re.search(
            "signal|exited|shared memory|share_memory_", text
        ):
            raise TrainingError(
                f"A loader process failed: {first_line(error)} That usually means too little "
                "memory, or too small a /dev/shm. Lower DATALOADER.NUM_WORKERS; 0 needs no shared "
                "memory."
            ) from None
        if (
            not isinstance(error, MemoryError | torch.OutOfMemoryError)
            and "allocate memory" not in text
        ):
            raise
        raise TrainingError(
            f"Out of memory: {first_line(error)[:200]} Earlier checkpoints are intact. For "
            "training, raise SOLVER.ACCUMULATION_STEPS, which keeps the batch, or lower "
            "INPUT.MIN_SIZE_TRAIN and MAX_SIZE_TRAIN. For evaluation, lower TEST.IMS_PER_BATCH."
        ) from None
