"""Runs programs side by side until a deadline, and leaves nothing of them behind."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Job:
    command: Sequence[str]
    folder: Path
    status: int | None = None
    """None if the deadline came before its end."""

    def output(self, stream: str) -> str:
        file = self.folder / stream
        return file.read_text(errors="replace") if file.exists() else ""


def run_jobs(jobs: Sequence[Job], at_once: int, deadline: float) -> None:
    waiting, running = list(jobs), list[tuple[Job, subprocess.Popen[bytes]]]()
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < at_once:
                job = waiting.pop(0)
                running.append((job, _start(job)))
            time.sleep(0.05)
            for job, process in list(running):
                if (status := process.poll()) is not None:
                    job.status = status
                    _end(process)
                    running.remove((job, process))
    finally:
        for _, process in running:
            _end(process)


def _start(job: Job) -> subprocess.Popen[bytes]:
    with (job.folder / "stdout").open("wb") as stdout, (job.folder / "stderr").open("wb") as stderr:
        return subprocess.Popen(
            job.command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
        )


def _end(process: subprocess.Popen[bytes]) -> None:
    """Its group holds the servers that it started, and their workers die with them."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
