"""Runs real Triton, to compare Despina with it."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.baseline import install


class TritonProcess:
    """A context manager like `despina.testing.ServerProcess`: `http`, `grpc` and `metrics` are `host:port`."""

    def __init__(
        self,
        repository: Path | str,
        *flags: str,
        timeout: float = 300,
        prefix: Sequence[str] = (),
        more_ports: Sequence[str] = (),
    ) -> None:
        """Each of `more_ports`, such as `vertex-ai`, gets an attribute too."""
        self._services = ("http", "grpc", "metrics", *more_ports)
        self._arguments = [*prefix, install(), f"--model-repository={repository}", "--exit-timeout-secs=1", *flags]
        self._timeout = timeout

    def __enter__(self):
        # Triton does not report the ports that it got for 0, so they are chosen for it.
        ports = dict(zip(self._services, _free_ports(len(self._services)), strict=True))
        for service, port in ports.items():
            setattr(self, service.replace("-", "_"), f"127.0.0.1:{port}")
        self._output = tempfile.TemporaryFile("ab+")
        self.process = subprocess.Popen(
            [*self._arguments, *(f"--{service}-port={port}" for service, port in ports.items())],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        deadline = time.monotonic() + self._timeout
        while "Started Metrics Service" not in (log := self.log):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.__exit__()
                raise RuntimeError(f"Triton did not start:\n{log}")
            time.sleep(0.05)
        return self

    def __exit__(self, *exception):
        # A clean exit removes its files in /dev/shm.
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._output.close()

    @property
    def log(self) -> str:
        descriptor = self._output.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait_for_log(self, text: str) -> None:
        wait_until(lambda: text in self.log)


def wait_until(condition, timeout: float = 60) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(0.02)


def pause_between_load_and_unload() -> None:
    """Triton crashes if a model is unloaded before the thread that loaded it has let go of it.

    That happens a moment after the load is answered, and nothing tells when.
    """
    time.sleep(1)


def _free_ports(count: int) -> list[int]:
    """From below the range that the system hands out, where any connection could take one while Triton loads."""
    ports: list[int] = []
    while len(ports) < count:
        if (port := random.SystemRandom().randrange(15_000, 32_000)) not in ports:
            with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
                ports.append(port)
    return ports
