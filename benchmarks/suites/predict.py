"""The plain route against `infer`: the same server, the same model and the same values."""

import functools
import json
import statistics

import numpy as np

from benchmarks import traffic, wire
from benchmarks.method import Load, Options, alternate, speedups
from benchmarks.report import Figure, Table
from benchmarks.servers import DESPINA, serve
from benchmarks.suites.http import MANY
from benchmarks.workloads import tiny

SHARE = 70
_NOTE = f"The rate of `predict` as a share of that of `infer` with JSON. Requests all differ, and come from {MANY}."


def _predict_call(model: str, inputs: wire.Tensors, id: str) -> wire.Call:
    """A plain body has no id. The headers and the values still differ."""
    return wire.json_post(f"/v2/models/{model}/predict", {name: array[0].tolist() for name, array in inputs.items()})


def _read(answer: bytes) -> wire.Tensors:
    document = json.loads(answer.partition(b"\r\n\r\n")[2])
    return {name: np.array(value, np.float32).reshape(1, -1) for name, value in document.items()}


def run(options: Options) -> Table:
    tiny.write(options.folder, DESPINA)
    routes = {"infer": (traffic.real(tiny), None), "predict": (traffic.real(tiny, _predict_call), _read)}
    cpu: dict[str, list[float]] = {route: [] for route in routes}
    with serve(DESPINA, options.folder, options.server_core) as server:

        def measure(seconds: float, route: str) -> Load:
            requests, read = routes[route]
            before = server.cpu_seconds()
            result = traffic.run(server, requests, MANY, seconds, read=read)
            cpu[route].append(1e6 * (server.cpu_seconds() - before) / len(result.timings))
            return result.load()

        for route in routes:
            measure(options.warm_up, route)
            cpu[route].clear()
        loads = alternate(routes, functools.partial(measure, options.seconds), options.rounds)
    details = {f"{route} req/s": Load.median(loads[route]).rate for route in routes}
    details |= {f"{route} CPU µs": statistics.median(cpu[route]) for route in routes}
    shares = [100 * ratio for ratio in speedups(loads["predict"], loads["infer"])]
    return Table(_NOTE, [Figure("`tiny`, one row", shares, "%", at_least=SHARE, details=details)])
