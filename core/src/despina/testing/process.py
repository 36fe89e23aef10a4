"""Runs `despina serve` as a real process on free loopback ports."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

_STARTED = re.compile(r"Started (HTTPService|GRPCInferenceService|Metrics Service) at (\S+:\d+)")


class ServerProcess:
    """A context manager. `http`, `grpc` and `metrics` are `host:port` once it has started."""

    def __init__(
        self,
        repository: Path | str,
        *flags: str,
        env: Mapping[str, str] | None = None,
        command: Sequence[str] = (sys.executable, "-m", "despina"),
        timeout: float = 300,
    ) -> None:
        ports = ["--host=127.0.0.1", "--http-port=0", "--grpc-port=0"]
        if "--disable-plugin=metrics" not in flags:
            ports.append("--metrics-port=0")
        self._arguments = [*command, "serve", str(repository), *ports, *flags]
        self._env = {**os.environ, **(env or {})}
        self._timeout = timeout
        self._final_log: str | None = None
        self.http = self.grpc = self.metrics = ""

    def __enter__(self) -> Self:
        self._output = tempfile.TemporaryFile("ab+")
        self.process = subprocess.Popen(
            self._arguments, env=self._env, stdin=subprocess.DEVNULL, stdout=self._output, stderr=subprocess.STDOUT
        )
        try:
            self.wait_for_log("Despina is ready", self._timeout)
        except BaseException:
            self.__exit__()
            raise
        addresses = dict(_STARTED.findall(self.log))
        self.http = addresses.get("HTTPService", "")
        self.grpc = addresses.get("GRPCInferenceService", "")
        self.metrics = addresses.get("Metrics Service", "")
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.stop()
        finally:
            self._final_log = self.log
            self._output.close()

    @property
    def log(self) -> str:
        """All that the server and its workers have printed."""
        if self._final_log is not None:
            return self._final_log
        descriptor = self._output.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait_for_log(self, text: str, timeout: float = 60) -> None:
        deadline = time.monotonic() + timeout
        while True:
            status = self.process.poll()
            if text in self.log:
                return
            if status is not None:
                raise RuntimeError(f"the server exited with status {status} before printing {text!r}:\n{self.log}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"the server did not print {text!r} in {timeout} s:\n{self.log}")
            time.sleep(0.02)

    def stop(self, signal_number: int = signal.SIGTERM, timeout: float = 60) -> int:
        """Signal the server, wait for it, and return its exit status."""
        self.process.send_signal(signal_number)
        try:
            return self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            raise TimeoutError(f"the server did not stop in {timeout} s:\n{self.log}") from None
