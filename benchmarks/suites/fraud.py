"""The card-fraud example's best rate at a p99 under 20 ms, with and without dynamic batching."""

import functools
import json
from collections.abc import Callable

from benchmarks import traffic, wire
from benchmarks.generator import Clients
from benchmarks.method import BenchmarkError, Load, Options, alternate, speedups
from benchmarks.report import Figure, Table
from benchmarks.servers import DESPINA, Server, serve
from examples.fraud.build import build, request_body

P99_MS = 20
TRANSACTIONS = 512
CONNECTIONS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_NOTE = (
    "A Python encoder feeds a forest and `mlp` in parallel, all on one core. Each config runs at the number of "
    f"connections that gave its best rate at a p99 under {P99_MS} ms."
)


def run(options: Options) -> Table:
    build(options.folder / "batched", dynamic_batching=True)
    build(options.folder / "single", dynamic_batching=False)
    documents = [json.loads(request_body(seed=seed)) for seed in range(TRANSACTIONS)]
    posts = [functools.partial(wire.json_post, "/v2/models/fraud/infer", document) for document in documents]
    calls = [traffic.vary(post, number) for number, post in enumerate(posts)]
    with (
        serve(DESPINA, options.folder / "batched", options.server_core) as batched,
        serve(DESPINA, options.folder / "single", options.server_core) as single,
    ):
        requests = [traffic.Request(call, "fraud", 1, single.post(call).tensors()) for call in calls]

        def measure(server: Server, connections: int, seconds: float = options.seconds / 2) -> Load:
            return traffic.run(server, requests, Clients(connections), seconds).load()

        for server in (batched, single):
            measure(server, 8)
        choices = {server: _screen(functools.partial(measure, server)) for server in (batched, single)}
        # A setting that screening let through by luck gives way to the next best.
        while True:
            if not all(choices.values()):
                raise BenchmarkError(f"no number of connections holds a p99 under {P99_MS} ms")
            loads = alternate(choices, lambda s: measure(s, choices[s][0], options.seconds), options.rounds)
            too_slow = [server for server in choices if Load.median(loads[server]).p99_ms >= P99_MS]
            if not too_slow:
                break
            for server in too_slow:
                choices[server] = [connections for connections in choices[server] if connections < choices[server][0]]

    def figure(label: str, server: Server) -> Figure:
        median = Load.median(loads[server])
        details = {"p50 ms": median.p50_ms, "p99 ms": median.p99_ms, "Connections": choices[server][0]}
        return Figure(label, [load.rate for load in loads[server]], " req/s", details=details)

    gain = Figure("Gain from batching", speedups(loads[batched], loads[single]), "x")
    return Table(_NOTE, [figure("With dynamic batching", batched), figure("Without", single), gain])


def _screen(measure: Callable[[int], Load]) -> list[int]:
    """The numbers of connections that hold the p99 in one short run, fastest first."""
    rates = {}
    for connections in CONNECTIONS:
        load = measure(connections)
        if load.p99_ms < P99_MS:
            rates[connections] = load.rate
        if load.p50_ms >= P99_MS:
            break
    return sorted(rates, key=lambda connections: -rates[connections])
