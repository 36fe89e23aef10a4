"""How start-up, memory and a request's cost grow from 100 to 1,000 small models."""

import dataclasses
import statistics

from benchmarks import traffic, wire
from benchmarks.generator import Clients
from benchmarks.method import Options, alternate, ratios
from benchmarks.report import Figure, Table, number
from benchmarks.servers import DESPINA, serve
from benchmarks.workloads import tiny

FEW, MANY = 100, 1000

_NOTE = (
    f"{MANY:,} copies of `tiny` in one repository against {FEW}, so linear growth is {MANY // FEW}x. Start-up and "
    "memory are what the models add to a server with one. A request's cost is from 64 connections to one of them."
)


def run(options: Options) -> Table:
    requests = traffic.real(tiny, models=["m0"])
    inputs, expected = tiny.samples[0]
    for count in (1, FEW, MANY):
        for n in range(count):
            dataclasses.replace(tiny, name=f"m{n}").write(options.folder / str(count), DESPINA)

    def measure(count: int) -> tuple[float, float, float]:
        with serve(DESPINA, options.folder / str(count), options.server_core) as server:
            last = server.post(wire.json_call(f"m{count - 1}", inputs))
            wire.check_answer(last.tensors(), expected, DESPINA)
            megabytes, cost = server.resident_bytes() / 1e6, 0.0
            if count > 1:
                traffic.run(server, requests, Clients(64), options.warm_up)
                cost = 1e6 / traffic.run(server, requests, Clients(64), options.seconds).load().rate
            return server.seconds_to_ready, megabytes, cost

    # This start fills the bytecode cache.
    measure(1)
    rounds = alternate((1, FEW, MANY), measure, options.rounds)

    def figure(label: str, column: int, unit: str, at_most: float) -> Figure:
        values = {count: [result[column] for result in results] for count, results in rounds.items()}
        few, many = ([a - b for a, b in zip(values[count], values[1], strict=True)] for count in (FEW, MANY))
        details = {f"{count:,} models": f"{number(statistics.median(values[count]))} {unit}" for count in (FEW, MANY)}
        return Figure(label, ratios(many, few), "x", at_most=at_most, details=details)

    # Each bound leaves a tenth for noise.
    linear = 1.1 * MANY / FEW
    return Table(
        _NOTE,
        [
            figure("Time to ready", 0, "s", linear),
            figure("Resident memory", 1, "MB", linear),
            figure("Cost of a request", 2, "µs", 1.1),
        ],
    )
