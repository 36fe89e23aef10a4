"""p99 against the baseline, when both are offered the same requests at the same times."""

import itertools
import statistics
from collections.abc import Sequence

import numpy as np

from benchmarks import traffic, workloads
from benchmarks.generator import Clients
from benchmarks.method import Load, Options, alternate, ratios
from benchmarks.report import Figure, Table
from benchmarks.servers import DESPINA, TRITON, Server, serve

ROWS = {"tiny": workloads.tiny, "mlp": workloads.mlp, "echo": workloads.echo}
SHARES = (0.2, 0.7)
CLIENTS = Clients(64)

_NOTE = (
    "Open-loop Poisson arrivals over JSON, at shares of the baseline's own best rate. Latency runs from each "
    "request's scheduled start. The result is Despina's p99 as a multiple of the baseline's."
)


def run(options: Options) -> Table:
    for name, server in itertools.product(options.rows, (DESPINA, TRITON)):
        ROWS[name].write(options.folder / server, server)
    with (
        serve(DESPINA, options.folder / DESPINA, options.server_core) as despina,
        serve(TRITON, options.folder / TRITON, options.server_core) as triton,
    ):
        figures = []
        for name in options.rows:
            requests = traffic.real(ROWS[name])
            _, best = (traffic.run(server, requests, CLIENTS, options.warm_up).load() for server in (despina, triton))
            figures += [_compare(requests, share * best.rate, (despina, triton), options) for share in SHARES]
    return Table(_NOTE, figures)


def _compare(
    requests: Sequence[traffic.Request], rate: float, servers: tuple[Server, Server], options: Options
) -> Figure:
    seeds = {server: itertools.count() for server in servers}

    def measure(server: Server) -> Load:
        random, seconds = np.random.default_rng(next(seeds[server])), options.seconds / 2
        schedule = np.sort(random.uniform(0, seconds, round(rate * seconds))).tolist()
        return traffic.run(server, requests, CLIENTS, schedule=schedule).load()

    p99 = {
        server: [load.p99_ms for load in loads] for server, loads in alternate(servers, measure, options.rounds).items()
    }
    details = {f"{server.name} p99 ms": statistics.median(values) for server, values in p99.items()}
    label = f"`{requests[0].model}` at {rate:,.0f} a second"
    return Figure(label, ratios(*p99.values()), "x", at_most=1, details=details)
