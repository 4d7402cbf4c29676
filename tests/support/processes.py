"""Starts real runs in the background, and watches them from outside."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path


class Job:
    """A command and all that it starts, found by a mark in their environment."""

    def __init__(self, arguments, scratch, env=None, **options):
        self.mark, self.log = uuid.uuid4().hex, scratch / f"{uuid.uuid4().hex}.txt"
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | (env or {}) | {"JOB_MARK": self.mark},
                start_new_session=True,
                **options,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.members():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()

    @property
    def output(self):
        return self.log.read_text()

    def members(self, containing=""):
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                environment = path.read_bytes()
                if self.mark.encode() in environment and containing.encode() in environment:
                    found.append(int(path.parent.name))
        return sorted(found)

    def rank(self, number):
        return self.members(f"\0RANK={number}\0")[0]

    def wait_until(self, condition, seconds=240, pause=0.02):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.poll() is None, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(pause)

    def wait_for(self, text):
        self.wait_until(lambda: text in self.output)

    def end(self, within=240):
        """Wait for the exit status, and check that nothing is left behind."""
        status, deadline = self.process.wait(within), time.monotonic() + 10
        while self.members():
            assert time.monotonic() < deadline, f"left behind: {self.members()}\n{self.output}"
            time.sleep(0.05)
        return status


def kill_at_random(arguments, folder, scratch, random, *, inside_a_save):
    """Start a run, and `kill -9` it after a random number of steps. Return what it printed."""
    with Job(arguments, scratch) as job:
        steps = random.randint(1, 4)
        job.wait_until(lambda: job.output.count("iter: ") >= steps, pause=0.002)
        if inside_a_save:
            # Suspending first makes sure that the file is still unfinished when the kill lands.
            def caught():
                if any(folder.glob(".model_*.partial")):
                    os.killpg(job.process.pid, signal.SIGSTOP)
                    time.sleep(0.05)
                    if any(folder.glob(".model_*.partial")):
                        return True
                    os.killpg(job.process.pid, signal.SIGCONT)
                return False

            job.wait_until(caught, pause=0)
        else:
            time.sleep(random.uniform(0, 0.1))
        os.killpg(job.process.pid, signal.SIGKILL)
        assert job.end() == -signal.SIGKILL
        return job.output
