"""A latency target against hand-picked batching settings, under load that swings tenfold."""

import itertools
import statistics
from collections.abc import Sequence

import numpy as np

from benchmarks import traffic, wire, workloads
from benchmarks.generator import Clients
from benchmarks.method import Load, Options, alternate, speedups
from benchmarks.report import Details, Figure, Table
from benchmarks.servers import DESPINA, serve

ROWS = {"20ms": 20, "50ms": 50}
# Heavier than `mlp`, so that the model is the bottleneck and not HTTP or the client.
WIDTHS = (64, 2048, 2048, 2048, 8)
OVERLOAD = 1.25
CONNECTIONS = 512
# Largest batch, queue delay and queue timeout, in twentieths of the target. The first is `dynamic_batching {}`.
GRID = [(64, 0, 0), (64, 2, 10), *itertools.product((16, 32, 64), (0,), (5, 10, 14))]


def schedule(peak: float, seconds: float, seed: int) -> list[float]:
    """Poisson arrivals in four equal phases: a tenth of `peak` a second, then `peak`, and the same again."""
    random, phase = np.random.default_rng(seed), seconds / 4
    phases = [
        random.uniform(n * phase, (n + 1) * phase, random.poisson(rate * phase))
        for n, rate in enumerate((peak / 10, peak) * 2)
    ]
    return sorted(np.concatenate(phases).tolist())


def best_fixed(loads: Sequence[Load], limit: float) -> int:
    """The index of the fastest that holds the target or, if none does, of the one that comes nearest."""
    return min(range(len(loads)), key=lambda n: (max(loads[n].p99_ms, limit), -loads[n].rate))


def run(options: Options) -> Table:
    tables = [_run(ROWS[row], options) for row in options.rows]
    method = (
        f"Open-loop Poisson arrivals at a {'-'.join(map(str, WIDTHS))} network step between {OVERLOAD} times its "
        "capacity and a tenth of that. Latency runs from each request's scheduled start, and covers answered requests; "
        "shed ones get a 503."
    )
    return Table(
        " ".join([method, *(table.note for table in tables)]), [each for table in tables for each in table.figures]
    )


def _run(limit: int, options: Options) -> Table:
    workload = workloads.dense("wide", WIDTHS)
    target = workloads.parameters({"despina.latency_target_ms": limit})
    configs = {"target": f"{workload.signature()}dynamic_batching {{}}\n{target}"}
    labels = {"target": f"`despina.latency_target_ms` of {limit}"}
    fixed = [f"fixed{n}" for n in range(len(GRID))]
    for model, (size, *shares) in zip(fixed, GRID, strict=True):
        delay, timeout = (share * limit // 20 for share in shares)
        policy = f"default_queue_policy {{ default_timeout_microseconds: {timeout * 1000} }}"
        batching = f"dynamic_batching {{ max_queue_delay_microseconds: {delay * 1000} {policy} }}\n"
        configs[model] = workload.signature(size) + batching
        labels[model] = f"batch {size}, delay {delay} ms, " + (f"timeout {timeout} ms" if timeout else "no timeout")
    for model, config in configs.items():
        workloads.write_onnx(options.folder, model, DESPINA, workload.model, config)
    requests = {model: traffic.real(workload, wire.binary_call, [model]) for model in configs}

    with serve(DESPINA, options.folder, options.server_core) as server:
        saturate = [traffic.run(server, requests[fixed[0]], Clients(128), options.warm_up) for _ in range(3)]
        peak = OVERLOAD * max(result.load().rate for result in saturate)
        # Within a round, every setting meets the same arrivals.
        seeds = {model: itertools.count() for model in configs}

        def measure(model: str, seconds: float = options.seconds) -> tuple[Load, float]:
            times = schedule(peak, seconds, next(seeds[model]))
            result = traffic.run(server, requests[model], Clients(CONNECTIONS), schedule=times, may_shed=True)
            return result.load(), result.shed() / len(times)

        for model in configs:
            measure(model, options.warm_up)
        results = alternate(configs, measure, options.rounds)

    loads = {model: [load for load, _ in results[model]] for model in configs}
    medians = {model: Load.median(loads[model]) for model in configs}
    best = fixed[best_fixed([medians[model] for model in fixed], limit)]

    def p99(model: str) -> Figure:
        shed = statistics.median(share for _, share in results[model])
        details: Details = {"Answered/s": medians[model].rate, "p50 ms": medians[model].p50_ms, "Shed": f"{shed:.1%}"}
        samples = [load.p99_ms for load in loads[model]]
        return Figure(f"p99: {labels[model]}", samples, " ms", None, None if model in fixed else limit, details)

    share = [100 * ratio for ratio in speedups(loads["target"], loads[best])]
    verdict = "is the fastest that holds" if medians[best].p99_ms <= limit else "comes nearest, as none holds"
    return Table(
        f"With a peak of {peak:,.0f} a second, of the fixed settings, {labels[best]} {verdict} a p99 of {limit} ms.",
        [p99("target"), Figure("Its rate, against the best fixed setting", share, "%", 90), *map(p99, fixed)],
    )
