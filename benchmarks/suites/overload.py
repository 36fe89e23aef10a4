"""The server at ten times its capacity, and beside one huge request."""

import contextlib
import itertools
import resource
import statistics
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks import traffic, wire, workloads
from benchmarks.generator import OK, SHED, Clients
from benchmarks.method import Options
from benchmarks.report import Figure, Table
from benchmarks.servers import DESPINA, Server, serve
from despina.testing import write_model

OVERLOAD = 10
FLOATS = 16384
BUDGET = 8 << 20
HEADROOM = 64 << 20
HUGE_ROWS = 20
PROBE = b"GET /v2/health/ready HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"

Sample = tuple[float, float]
"""The milliseconds that an exchange took, and the server's megabytes just then."""


@contextlib.contextmanager
def _sampling(server: Server, messages: Iterable[bytes]) -> Iterator[list[Sample]]:
    samples: list[Sample] = []
    done, process = threading.Event(), psutil.Process(server.pid)
    failures: list[Exception] = []

    def sample() -> None:
        try:
            with wire.Connection(server.http) as connection:
                for message in messages:
                    if done.wait(0.005):
                        break
                    started = time.perf_counter()
                    connection.exchange(message).checked()
                    samples.append(((time.perf_counter() - started) * 1000, process.memory_info().rss / 1e6))
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
    for failure in failures:
        raise failure


def run(options: Options) -> Table:
    note = (
        f"A model that takes 10 ms gets open-loop requests of {FLOATS * 4 >> 10} KiB at {OVERLOAD} times its capacity, "
        f"with `--max-pending-bytes` at {BUDGET >> 20} MiB and the process's data limited to {HEADROOM >> 20} MiB more "
        "than it had at rest. Growth compares the peak of each round with that of the first."
    )
    return Table(note, [*_overloaded(options), _beside_a_huge_request(options)])


def _overloaded(options: Options) -> list[Figure]:
    config = f'backend: "python"\n{workloads.Workload("busy", (FLOATS,), (1,)).signature()}'
    write_model(options.folder / "busy", "busy", config, {"1/model.py": Path(__file__).parents[1] / "models/busy.py"})
    arrays = np.random.default_rng(0).standard_normal((64, 1, FLOATS), np.float32)
    requests = traffic.pool(wire.binary_call, (("busy", {"x": x}, {"y": x[:, :1]}) for x in arrays))
    shares, probes, peaks, shed = [], [], [], []
    with serve(DESPINA, options.folder / "busy", options.server_core, f"--max-pending-bytes={BUDGET}") as server:
        process = psutil.Process(server.pid)
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + HEADROOM,) * 2)
        for _ in range(options.rounds):
            peak = traffic.run(server, requests, Clients(4), options.seconds / 2).load().rate
            schedule = np.arange(0, options.seconds * 2, 1 / (peak * OVERLOAD)).tolist()
            with _sampling(server, itertools.repeat(PROBE)) as samples:
                result = traffic.run(server, requests, Clients(512), schedule=schedule, may_shed=True)
            # The backlog drains with no overload, so only answers within the offered period count.
            statuses = result.timings["status"]
            last_refusal = np.flatnonzero(statuses == SHED)[-1]
            shares.append(100 * int((statuses[:last_refusal] == OK).sum()) / schedule[-1] / peak)
            probes.append(max(milliseconds for milliseconds, _ in samples))
            peaks.append(max(megabytes for _, megabytes in samples))
            shed.append(result.shed() / len(schedule))
    return [
        Figure("Throughput, against the peak", shares, "%", 80, details={"Refused": f"{statistics.median(shed):.0%}"}),
        Figure("Slowest readiness probe", probes, " ms", at_most=100),
        Figure(
            "Memory growth", [100 * (each / peaks[0] - 1) for each in peaks], "%", at_most=5, details={"MB": peaks[-1]}
        ),
    ]


def _beside_a_huge_request(options: Options) -> Figure:
    for workload in (workloads.tiny, workloads.image):
        workload.write(options.folder / "huge", DESPINA)
    huge = wire.json_call("image", workloads.image.inputs(HUGE_ROWS)).encode()
    requests = traffic.real(workloads.tiny)
    slowest = []
    with serve(DESPINA, options.folder / "huge", options.server_core) as server:
        for _ in range(options.rounds):
            small = (request.call.encode() for request in itertools.cycle(requests))
            with _sampling(server, small) as samples, wire.Connection(server.http) as connection:
                connection.exchange(huge).checked()
            slowest.append(max(milliseconds for milliseconds, _ in samples))
    return Figure(f"Slowest small request beside {len(huge) / 1e6:.0f} MB of JSON", slowest, " ms", at_most=100)
