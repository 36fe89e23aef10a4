"""A bystander's latency beside each kind of bad neighbour, against its latency alone and against the baseline's."""

import contextlib
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil

from benchmarks import traffic, wire, workloads
from benchmarks.method import BenchmarkError, Options, percentile
from benchmarks.neighbours import NEIGHBOURS, make_trouble
from benchmarks.report import Figure, Table, number
from benchmarks.servers import DESPINA, Server, contenders, serve

ROWS = NEIGHBOURS
INTERVAL = 0.005
PATIENCE = 10
BUDGET = 256 << 20

_NOTE = (
    f"The bystander calls `tiny` every {INTERVAL * 1000:g} ms, and its latency runs from each call's scheduled start. "
    f"A call fails if it is refused, or has no answer in {PATIENCE} s. Each round has a fresh server, with "
    f"`--max-pending-bytes` at {BUDGET >> 20} MiB for Despina. The result is Despina's slowest call beside the "
    "neighbour, less its slowest alone. Memory is the growth of the whole process tree at its peak."
)


class Seen(NamedTuple):
    p99: float
    slowest: float
    failed: int
    megabytes: float


def run(options: Options) -> Table:
    return Table(_NOTE, [_row(name, options) for name in options.rows])


def _row(name: str, options: Options) -> Figure:
    details: dict[str, float | str] = {}
    added: list[float] = []
    failed: list[float] = []
    for server in contenders(options):
        repository, neighbour = options.folder / name / server, NEIGHBOURS[name]
        workloads.tiny.write(repository, server)
        neighbour.write(repository, neighbour.model, server)
        flags = [f"--max-pending-bytes={BUDGET}"] if server == DESPINA else []
        rounds = []
        for _ in range(options.rounds):
            with serve(server, repository, options.server_core, "--exit-timeout-secs=0", *flags, grace=2) as running:
                rounds.append(_alone_and_beside(running, name, options.seconds))
        alone, beside = zip(*rounds, strict=True)
        p99s = (number(statistics.median(each.p99 for each in side)) for side in (alone, beside))
        details[f"{server} p99 ms, alone and beside"] = " → ".join(p99s)
        details[f"{server} MB"] = round(statistics.median(b.megabytes - a.megabytes for a, b in rounds))
        if server == DESPINA:
            added, failed = [b.slowest - a.slowest for a, b in rounds], [sum(each.failed for each in beside)]
        else:
            details[f"{server} slowest ms"] = statistics.median(each.slowest for each in beside)
            details[f"{server} failed"] = sum(each.failed for each in beside)
    failures = Figure("Failed", failed, "", at_most=0)
    return Figure(NEIGHBOURS[name].label, added, " ms", at_most=100, details=details, also=failures)


def _alone_and_beside(server: Server, name: str, seconds: float) -> tuple[Seen, Seen]:
    messages = (request.call.encode() for request in itertools.cycle(traffic.real(workloads.tiny)))
    server.post(traffic.real(workloads.tiny)[0].call)
    end = time.monotonic() + seconds
    alone = _watch(server, messages, lambda: time.monotonic() < end)
    # A process of its own, so that it does not hold the bystander's GIL.
    process = multiprocessing.get_context("fork").Process(target=_make_trouble, args=(name, server, seconds))
    process.start()
    beside = _watch(server, messages, process.is_alive)
    if process.exitcode:
        raise BenchmarkError(f"the neighbour '{name}' ended with status {process.exitcode}")
    return alone, beside


def _make_trouble(name: str, server: Server, seconds: float) -> None:
    # It shares a core with the bystander's client, which comes first.
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        make_trouble(name, server.http, server.grpc)


def _watch(server: Server, messages: Iterator[bytes], goes_on: Callable[[], bool]) -> Seen:
    latencies, failed, peak = [], 0, 0
    connection, due = None, time.perf_counter()
    while goes_on():
        time.sleep(max(due - time.perf_counter(), 0))
        try:
            connection = connection or wire.Connection(server.http)
            connection.socket.settimeout(PATIENCE)
            failed += connection.exchange(next(messages)).status != 200
        except OSError:
            failed, connection = failed + 1, None
        latencies.append((time.perf_counter() - due) * 1000)
        due += INTERVAL
        if len(latencies) % 20 == 1:
            peak = max(peak, _private_bytes(server))
    if connection is not None:
        connection.socket.close()
    return Seen(percentile(latencies, 99), max(latencies), failed, peak / 1e6)


def _private_bytes(server: Server) -> int:
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in server.processes():
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total
