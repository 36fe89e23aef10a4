"""Builds and runs generator.c, the load generator. One Python process could not keep a server busy."""

import functools
import hashlib
import math
import os
import platform
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.baseline import cache_folder
from benchmarks.method import BenchmarkError, Load
from benchmarks.wire import Call, Protocol
from tests.support.programs import install_from_debian

OK, SHED = 200, 503
_PATIENCE_SECONDS = 120

# These mirror the structs of generator.c.
_SETTINGS = struct.Struct("6qdqd")
_TOTALS = struct.Struct("ddq")
_TIMING = np.dtype([("call", "i8"), ("status", "i8"), ("due", "f8"), ("latency", "f8")])
_ID = struct.Struct("qq")
_SIZE = struct.Struct("q")


class Stuck(BenchmarkError):
    """The server stopped answering."""


@dataclass(frozen=True)
class Clients:
    connections: int
    depth: int = 1
    """The gRPC calls in flight on each connection."""
    body_delay: float = 0
    """The seconds between an HTTP request's head and its body."""

    def __str__(self) -> str:
        connections = "1 connection" if self.connections == 1 else f"{self.connections} connections"
        if self.depth > 1:
            return f"{self.connections * self.depth} calls on {connections}"
        return connections


@dataclass(frozen=True)
class Run:
    timings: NDArray[Any]
    """For each request, in the order of the answers: its `call`'s index, `status`, `due` time and `latency`."""
    seconds: float
    """From the start to the last answer, so a backlog lowers the rate."""
    busy: float
    """The share of that time in which the generator was not waiting. Near 1, it sets the pace."""
    answers: dict[int, bytes]
    """The last good answer to each call, by the call's index."""
    bad_answer: bytes

    def answered(self) -> NDArray[Any]:
        return self.timings.compress(self.timings["status"] == OK)

    def shed(self) -> int:
        return int((self.timings["status"] == SHED).sum())

    def load(self) -> Load:
        latencies = (self.answered()["latency"] * 1000).tolist()
        return Load.of(len(latencies) / self.seconds, latencies)

    def check(self, may_shed: bool = False) -> None:
        failed = len(self.timings) - len(self.answered())
        if may_shed:
            failed -= self.shed()
        if failed:
            answer = self.bad_answer[:1000].decode(errors="replace")
            raise BenchmarkError(f"{failed} of {len(self.timings)} requests failed. The last refusal was:\n{answer}")


def send(
    port: int,
    calls: Sequence[Call],
    clients: Clients,
    *,
    seconds: float = math.inf,
    requests: int = 2**62,
    schedule: Sequence[float] | None = None,
    limit: float | None = None,
) -> Run:
    """Send `calls` round and round, for `seconds` or until `requests` are sent, and wait for every answer.

    Each client sends again as soon as it has an answer. With a `schedule`, there is instead one request at each of its
    times, and latency counts from then, even if no connection was free until later.
    """
    if schedule is not None:
        requests = len(schedule)
    if limit is None:
        limit = _PATIENCE_SECONDS + (seconds if seconds < math.inf else max(schedule or [0]))
    protocol = calls[0].protocol
    if protocol is Protocol.HTTP and clients.depth > 1:
        raise ValueError("an HTTP/1.1 connection carries one request at a time")
    counts = (port, protocol.value, clients.connections, clients.depth, len(calls), requests)
    parts = [_SETTINGS.pack(*counts, seconds, schedule is not None, clients.body_delay)]
    parts.append(np.array(schedule or [], np.float64).tobytes())
    for call in calls:
        head = call.head().encode()
        parts += [_SIZE.pack(len(head)), head, _SIZE.pack(len(call.body)), call.body]
        parts.append(_ID.pack(call.body.index(call.id.encode()), len(call.id)))
    try:
        result = subprocess.run([build()], input=b"".join(parts), capture_output=True, timeout=limit)
    except subprocess.TimeoutExpired:
        raise Stuck(f"the requests were not all answered in {limit:g} s") from None
    if result.returncode:
        reason = result.stderr[:2000].decode(errors="replace")
        raise BenchmarkError(f"the load generator stopped with status {result.returncode}: {reason}")

    output = BytesIO(result.stdout)
    elapsed, idle, count = _TOTALS.unpack(output.read(_TOTALS.size))
    if not count:
        raise BenchmarkError("no request was answered")
    timings, *answers, bad_answer = (
        output.read(_SIZE.unpack(output.read(_SIZE.size))[0]) for _ in range(len(calls) + 2)
    )
    kept = {index: answer for index, answer in enumerate(answers) if answer}
    return Run(np.frombuffer(timings, _TIMING), elapsed, 1 - idle / elapsed, kept, bad_answer)


@functools.cache
def build() -> Path:
    """Return the program. The first call on a machine compiles it."""
    source = Path(__file__).with_suffix(".c")
    key = hashlib.sha256(source.read_bytes() + platform.machine().encode()).hexdigest()[:12]
    program = cache_folder() / f"generator-{key}"
    if not program.exists() and _compile(source, program) is not None:
        log = install_from_debian("gcc", "libc6-dev", "libnghttp2-dev")
        if complaint := _compile(source, program):
            raise BenchmarkError(
                "the load generator needs a C compiler and libnghttp2's headers: "
                f"`apt install gcc libnghttp2-dev`\n{complaint}{log}"
            )
    return program


def _compile(source: Path, program: Path) -> str | None:
    """Return what went wrong, if anything. The program appears whole or not at all."""
    program.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=program.parent) as folder:
        draft = Path(folder, "draft")
        command = [os.environ.get("CC", "cc"), "-O2", "-o", str(draft), str(source), "-lnghttp2"]
        try:
            subprocess.run(command, capture_output=True, text=True, check=True)
        except FileNotFoundError as error:
            return str(error)
        except subprocess.CalledProcessError as error:
            return f"{error}\n{error.stderr}"
        draft.replace(program)
    return None
