"""Runs a detbench command, and sends it SIGTERM once its standard input is closed.

The system closes a pipe when its writer ends, even by `kill -9`. So a run that is started through
this module saves and stops when the comparison is gone.
"""

import os
import runpy
import signal
import sys
import threading


def _stop_at_end_of_input() -> None:
    os.read(sys.stdin.fileno(), 1)  # Nothing is ever written.
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_at_end_of_input, name="tether", daemon=True).start()
    runpy.run_module("detbench", run_name="__main__")
