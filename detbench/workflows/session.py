"""What surrounds every command that runs a model: its log, its device and the other ranks."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from detbench.assembly.device import device_for
from detbench.assembly.resolve import follow_cores, resolve
from detbench.config.node import Config
from detbench.console import Transcript, log, transcript
from detbench.errors import DetbenchError, InputError
from detbench.files import checked_path
from detbench.runtime.device import DevicePolicy, policy_for
from detbench.runtime.process_group import ranks_joined
from detbench.runtime.shortages import shortages_explained
from detbench.workflows.agreement import check_same_config


class Session(NamedTuple):
    cfg: Config  # resolved, but it has not followed weights or data yet
    policy: DevicePolicy
    transcript: Transcript


@contextmanager
def open_session(
    cfg: Config, *, log_to_stderr: bool = False, brief: bool = False
) -> Iterator[Session]:
    """Check the config, pick the device and join the other ranks. Errors go into the log too."""
    with transcript(to_stderr=log_to_stderr, brief=brief) as log_handler:
        try:
            cfg = resolve(cfg)
            checked_path(cfg.OUTPUT_DIR, "OUTPUT_DIR")
            policy = policy_for(device_for(cfg))
            with ranks_joined(policy, cfg.DISTRIBUTED.TIMEOUT), shortages_explained():
                check_same_config(cfg)
                yield Session(follow_cores(cfg, policy), policy, log_handler)
        except DetbenchError as error:
            with suppress(OSError, InputError):  # The log may be what failed.
                log.error(error.with_notes(), extra={"file_only": True})
            raise
