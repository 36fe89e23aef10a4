"""What more frontends give, and what the one engine behind them can take."""

import os
import statistics

import psutil

from benchmarks import traffic, workloads
from benchmarks.generator import Clients
from benchmarks.method import Load, Options, alternate, pinned, speedups
from benchmarks.report import Figure, Table
from benchmarks.servers import DESPINA, Server, cpu_seconds, serve

_NOTE = (
    "For `image` the server and its load share both cores, unpinned. For `tiny` the engine's process has one core, and "
    "two frontends share the other with the load; its cost is its CPU time over the requests that it answered, model "
    "included. One engine can take no more requests than the inverse of that, however many cores its frontends have."
)


def run(options: Options) -> Table:
    for workload in (workloads.image, workloads.tiny):
        workload.write(options.folder, DESPINA)
    [client_core] = os.sched_getaffinity(0)
    with (
        serve(DESPINA, options.folder, options.server_core) as one,
        serve(DESPINA, options.folder, options.server_core, "--frontends=2") as two,
    ):
        engine = psutil.Process(two.pid)
        for process in (psutil.Process(one.pid), engine, *engine.children()):
            _move(process, {client_core, options.server_core})
        with pinned(client_core, options.server_core):
            gain = _gain(one, two, options)
        _move(engine, {options.server_core})
        for frontend in engine.children():
            _move(frontend, {client_core})
        costs = [_engine_cost(two, options) for _ in range(options.rounds + 1)][1:]
    ceiling = {"Ceiling, req/s": 1e6 / statistics.median(costs)}
    return Table(_NOTE, [gain, Figure("The engine's cost for a request of `tiny`", costs, " µs", details=ceiling)])


def _move(process: psutil.Process, cores: set[int]) -> None:
    for thread in process.threads():
        os.sched_setaffinity(thread.id, cores)


def _gain(one: Server, two: Server, options: Options) -> Figure:
    requests = traffic.real(workloads.image)

    def measure(server: Server, seconds: float = options.seconds) -> Load:
        return traffic.run(server, requests, Clients(8), seconds).load()

    for server in (one, two):
        measure(server, options.warm_up)
    loads = alternate((two, one), measure, options.rounds)
    details = {"One, req/s": Load.median(loads[one]).rate, "Two, req/s": Load.median(loads[two]).rate}
    return Figure("`image` over JSON, two frontends against one", speedups(*loads.values()), "x", 1.5, details=details)


def _engine_cost(server: Server, options: Options) -> float:
    requests, before = traffic.real(workloads.tiny), cpu_seconds(server.pid)
    result = traffic.run(server, requests, Clients(128), options.seconds)
    return 1e6 * (cpu_seconds(server.pid) - before) / len(result.timings)
