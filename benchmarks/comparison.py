"""One row of a table of rates: Despina, the baseline and the control, measured in the same alternating rounds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks import traffic
from benchmarks.generator import Clients
from benchmarks.method import Load, Options, alternate, speedups
from benchmarks.report import Figure, number
from benchmarks.servers import Server

BASELINE_NOTE = (
    "The baseline runs ONNX models through Triton's Python backend; Triton's C++ ONNX backend, which no wheel has, "
    "is 1.2 to 2.1 times as fast as that."
)
NOTE = (
    f"Despina's rate as a multiple of the baseline's. {BASELINE_NOTE} The control is Despina on one request to `tiny`, "
    "repeated. `CPU µs` is the processor time of Despina's processes for a request, and `Load busy` the share of the "
    "time in which the load generator was working."
)


@dataclass(frozen=True, eq=False)
class Side:
    """One server under one load."""

    server: Server
    requests: Sequence[traffic.Request]
    clients: Clients
    port: int | None = None
    """That of a proxy in front of the server."""


class _Round(NamedTuple):
    load: Load
    cpu_microseconds: float
    busy: float


def compare(
    label: str,
    options: Options,
    ours: Side,
    baseline: Side | None,
    control: Side | None = None,
    *,
    speedup: float | None = None,
    share: float | None = None,
) -> Figure:
    """`speedup` is the target against the baseline, and `share` the percentage of the control that should be kept."""

    def measure(side: Side, seconds: float = options.seconds) -> _Round:
        before = side.server.cpu_seconds()
        run = traffic.run(side.server, side.requests, side.clients, seconds, port=side.port)
        return _Round(run.load(), 1e6 * (side.server.cpu_seconds() - before) / len(run.timings), run.busy)

    # Despina is in the middle, so that it is next in time to both of the figures that it is divided by.
    sides = [side for side in (control, ours, baseline) if side]
    for side in sides:
        measure(side, options.warm_up)
    rounds = alternate(sides, measure, options.rounds)
    loads = {side: [each.load for each in rounds[side]] for side in sides}

    medians = {side.server.name: Load.median(loads[side]) for side in (ours, baseline) if side}
    details: dict[str, float | str] = {f"{name} req/s": load.rate for name, load in medians.items() if baseline}
    for name, load in medians.items():
        details[f"{name} p50, p99 ms"] = f"{number(load.p50_ms)}, {number(load.p99_ms)}"
    details["CPU µs"] = statistics.median(each.cpu_microseconds for each in rounds[ours])
    # The generator spins while it holds a body back.
    if not ours.clients.body_delay:
        details["Load busy"] = f"{statistics.median(each.busy for each in rounds[ours]):.0%}"
    kept = None
    if control:
        kept = Figure("Of the control", [100 * ratio for ratio in speedups(loads[ours], loads[control])], "%", share)
    if baseline:
        return Figure(label, speedups(loads[ours], loads[baseline]), "x", speedup, details=details, also=kept)
    return Figure(label, [load.rate for load in loads[ours]], " req/s", details=details, also=kept)
