"""Turns a hang between ranks into a message that names the rank at fault.

On each rank a thread publishes a pulse in the launcher's store, and reads the others'. It works
while the main thread is stuck in a collective call, under NCCL as under gloo.
"""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from detbench import distributed
from detbench.console import log
from detbench.errors import DetbenchError, PeerError, show

_BEAT = 0.5  # seconds
_SILENCE = 3.0  # without a pulse, after which a rank that has broken off counts as gone
_DEATH = 120.0  # the same for any rank; parsing a large file can stop a pulse for a while
_GRACE = 5.0  # for the main thread to meet a failure itself, and leave in good order
_FAILURE = "failure"


class Pulse(NamedTuple):
    beat: int
    collectives: int
    place: str  # what its main thread is running


class Watchdog:
    def __init__(self, store: dist.Store, timeout: float) -> None:
        self._store, self._timeout = store, timeout
        self._rank, self._ranks = distributed.rank(), distributed.world_size()
        self._main = threading.get_ident()
        # For each rank: its last pulse, and when that arrived.
        self._heard = {rank: (Pulse(0, -1, ""), time.monotonic()) for rank in range(self._ranks)}
        self._verdict: PeerError | None = None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._done.set()
        self._thread.join(_GRACE)

    def announce(self, error: BaseException) -> None:
        """Tell the other ranks why this one is leaving. The first announcement stands."""
        status = error.exit_status if isinstance(error, DetbenchError) else 1
        own = f"Rank {self._rank} stopped: {str(error) or type(error).__name__}"
        text = str(error) if isinstance(error, PeerError) else own
        try:
            self._store.compare_set(_FAILURE, "", json.dumps([text, status]))
        except dist.DistError:
            return  # The store is gone, which the others will see for themselves.

    def explain(self) -> PeerError | None:
        """After a collective call has failed, find the rank that broke it off."""
        deadline = time.monotonic() + _SILENCE + 2 * _BEAT
        while self._verdict is None and time.monotonic() < deadline:
            time.sleep(_BEAT / 5)
        silent = [rank for rank in self._heard if self._silence(rank) > _SILENCE]
        if self._verdict is None and silent:
            return PeerError(
                f"Rank {', '.join(map(str, silent))} is gone. If it left no error of its own, it "
                "was killed, often for lack of memory. Run the same command again to resume."
            )
        return self._verdict

    def _watch(self) -> None:
        beat, count, moved = 0, -1, time.monotonic()
        while self._verdict is None:
            beat, before, count = beat + 1, count, distributed.collectives_begun()
            moved = moved if count == before else time.monotonic()
            try:
                pulse = Pulse(beat, count, self._place())
                self._store.set(f"pulse/{self._rank}", json.dumps(pulse))
                self._listen()
                self._accuse(count, waited=time.monotonic() - moved)
                if self._store.check([_FAILURE]):
                    self._verdict = PeerError(*json.loads(self._store.get(_FAILURE)))
            except dist.DistError:
                gone = "The launcher is gone or, without one, rank 0."
                self._verdict = PeerError(f"{gone} Run the same command again to resume.")
            if self._done.wait(_BEAT):
                return
        if not self._done.wait(_GRACE):
            show(self._verdict)
            with suppress(OSError):
                log.error(self._verdict, extra={"file_only": True})
            os._exit(self._verdict.exit_status)  # Nothing else ends a wait inside NCCL.

    def _listen(self) -> None:
        unheard = [rank for rank, (pulse, _) in self._heard.items() if not pulse.beat]
        absent = {rank for rank in unheard if not self._store.check([f"pulse/{rank}"])}
        ranks = [rank for rank in self._heard if rank not in absent]
        for rank, text in zip(
            ranks, self._store.multi_get([f"pulse/{x}" for x in ranks]), strict=True
        ):
            if (pulse := Pulse(*json.loads(text))).beat != self._heard[rank][0].beat:
                self._heard[rank] = pulse, time.monotonic()

    def _accuse(self, own_count: int, waited: float) -> None:
        """If no rank is behind, all are busy with the same thing, such as compiling."""
        faults = []
        for rank, (pulse, _) in self._heard.items():
            if pulse.beat and self._silence(rank) > min(self._timeout, _DEATH):
                faults.append(f"rank {rank} is gone or suspended")
            elif waited > self._timeout and pulse.collectives < own_count:
                state = f"is late, in {pulse.place}" if pulse.beat else "never joined"
                faults.append(f"rank {rank} {state}")
        if faults:
            wait = f"Rank {self._rank} has waited {waited:.0f} s: {'; '.join(faults)}."
            self.announce(PeerError(f"{wait} If that may take longer, raise DISTRIBUTED.TIMEOUT."))

    def _silence(self, rank: int) -> float:
        return time.monotonic() - self._heard[rank][1]

    def _place(self) -> str:
        frame, names = sys._current_frames().get(self._main), list[str]()
        while frame is not None and len(names) < 3:
            file = Path(frame.f_code.co_filename)
            if "torch" not in file.parts:
                names.append(f"{frame.f_code.co_name} ({file.name}:{frame.f_lineno})")
            frame = frame.f_back
        return " < ".join(names)
