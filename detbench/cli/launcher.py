"""`--nproc N`: starts a command once for each rank on this machine, and waits for all."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

from detbench.errors import InputError

_GRACE = 15  # seconds that the other ranks get to report and leave, once one has failed


def launch(ranks: int, words: Sequence[str]) -> int:
    """Return the exit status of the first rank that failed, or 0."""
    import torch.distributed as dist

    from detbench import distributed
    from detbench.runtime.cores import usable_cores

    if distributed.world_size() > 1:
        raise InputError("--nproc starts the processes itself. Use it or a launcher, not both.")
    # The store lives here, on a port that the system picks, and so outlives any rank.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    options: Any = {"is_master": True, "wait_for_workers": False}
    store = dist.TCPStore("127.0.0.1", port, master_listen_fd=listener.detach(), **options)
    threads = max(1, len(usable_cores()) // ranks)
    environment = {"OMP_NUM_THREADS": str(threads)} | dict(os.environ)
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    command = [sys.executable, "-m", "detbench", *words]
    places = (dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks))
    processes = [subprocess.Popen(command, env=environment | place) for place in places]

    def forward(number: int, _: object) -> None:
        for process in processes:
            process.send_signal(number)

    before = {number: signal.signal(number, forward) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        return _wait(processes)
    finally:
        for process in processes:
            process.kill()
            process.wait()
        for number, handler in before.items():
            signal.signal(number, handler)


def _wait(processes: list[subprocess.Popen[bytes]]) -> int:
    status, deadline = 0, float("inf")
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in processes]
        for rank, own in enumerate(statuses):
            if own and not status:
                status, deadline = own if own > 0 else 128 - own, time.monotonic() + _GRACE
                if own < 0:
                    name = signal.Signals(-own).name
                    print(f"detbench: rank {rank} was ended by {name}", file=sys.stderr)
        if None not in statuses:
            break
        time.sleep(0.05)
    return status
