"""Runs Despina or the baseline on one core, and reads its statistics."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from benchmarks import baseline
from benchmarks.method import BenchmarkError, Options, pinned
from benchmarks.wire import Call, Connection, Reply

DESPINA, TRITON = "Despina", "Triton"


@dataclass(frozen=True)
class Server:
    name: str
    pid: int
    http: int
    grpc: int
    seconds_to_ready: float
    credentials: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The headers that its statistics need."""

    def post(self, call: Call) -> Reply:
        with Connection(self.http) as connection:
            return connection.exchange(call.encode()).checked()

    def statistics(self, model: str) -> Any:
        reply = _get(self.http, f"/v2/models/{model}/stats", self.credentials)
        return json.loads(reply.checked().body)["model_stats"][0]

    def inferences(self, *models: str) -> int:
        """The rows that these models have computed so far."""
        return sum(int(self.statistics(model)["inference_count"]) for model in models)

    def check_count(self, models: Collection[str], expected: int) -> None:
        """An answer that no model computed is an HTTP 200 too. A server may count a request just after answering it."""
        deadline = time.monotonic() + 2
        while (counted := self.inferences(*models)) < expected and time.monotonic() < deadline:
            time.sleep(0.005)
        if counted != expected:
            names = ", ".join(sorted(models))
            raise BenchmarkError(f"{self.name} has counted {counted} inferences of {names}, and its clients {expected}")

    def processes(self) -> list[psutil.Process]:
        process = psutil.Process(self.pid)
        return [process, *process.children(recursive=True)]

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self.processes())

    def cpu_seconds(self) -> float:
        return sum(cpu_seconds(process.pid) for process in self.processes())


def cpu_seconds(pid: int) -> float:
    """From the kernel's clock of a process's CPU time, which is finer than the ticks in /proc."""
    return time.clock_gettime(~pid << 3 | 2)


def contenders(options: Options) -> list[str]:
    return [DESPINA, TRITON] if options.baseline else [DESPINA]


@contextlib.contextmanager
def serve(name: str, repository: Path, core: int, *flags: str, grace: float = 40) -> Iterator[Server]:
    """At the end the server has `grace` seconds to stop. Then it is killed, with the processes that it started."""
    program = [str(baseline.install())] if name == TRITON else [sys.executable, "-m", "despina", "serve"]
    http, grpc, metrics = free_ports(3)
    command = [*program, f"--model-repository={repository}", *flags]
    command += [f"--http-port={http}", f"--grpc-port={grpc}", f"--metrics-port={metrics}"]
    # An installed server starts from cached bytecode, and stays on loopback without DESPINA_HOST.
    env = {key: value for key, value in os.environ.items() if key not in ("PYTHONDONTWRITEBYTECODE", "DESPINA_HOST")}
    with tempfile.NamedTemporaryFile(prefix="despina-bench-") as log:
        with pinned(core):
            started = time.perf_counter()
            process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while not _ready(http):
                if process.poll() is not None or time.perf_counter() - started > 300:
                    raise BenchmarkError(f"{name} did not start:\n{Path(log.name).read_text(errors='replace')}")
                time.sleep(0.002)
            try:
                yield Server(name, process.pid, http, grpc, time.perf_counter() - started)
            except Exception as error:
                # A client sees only a closed socket, and cannot say which contender died.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    status, text = process.wait(1), Path(log.name).read_text(errors="replace")
                    raise BenchmarkError(f"{name} ended mid-run with status {status}:\n{text[-4000:]}") from error
                raise
        finally:
            _stop(process, grace)


def _stop(process: subprocess.Popen[bytes], grace: float) -> None:
    process.terminate()
    try:
        process.wait(grace)
    except subprocess.TimeoutExpired:
        server = psutil.Process(process.pid)
        for each in [*server.children(recursive=True), server]:
            with contextlib.suppress(psutil.NoSuchProcess):
                # Triton removes these only at a clean exit.
                regions = [area.path for area in each.memory_maps() if area.path.startswith("/dev/shm/triton_")]
                each.kill()
                for region in regions:
                    Path(region).unlink(missing_ok=True)
        process.wait()


def _get(port: int, path: str, headers: Mapping[str, str]) -> Reply:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    with Connection(port) as connection:
        return connection.exchange(f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n{lines}\r\n".encode())


def _ready(port: int) -> bool:
    try:
        return _get(port, "/v2/health/ready", {}).status == 200
    except OSError:
        return False


def free_ports(count: int) -> Sequence[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
