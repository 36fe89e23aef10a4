"""The same comparison through NVIDIA's own load generator, which repeats one request and costs more than ours."""

import itertools
import re
import statistics
import subprocess

from benchmarks import perf_analyzer, workloads
from benchmarks.method import BenchmarkError, Options, alternate, ratios
from benchmarks.report import Figure, Table
from benchmarks.servers import DESPINA, TRITON, Server, serve

# Not `image`: on it perf_analyzer's own memory grows by gigabytes in seconds.
ROWS = {"tiny": (workloads.tiny, 64), "mlp": (workloads.mlp, 64)}

_NOTE = "perf_analyzer's throughput on Despina as a multiple of that on the baseline, on one repeated binary request."


def run(options: Options) -> Table:
    for name, server in itertools.product(options.rows, (DESPINA, TRITON)):
        ROWS[name][0].write(options.folder / server, server)
    with (
        serve(DESPINA, options.folder / DESPINA, options.server_core) as despina,
        serve(TRITON, options.folder / TRITON, options.server_core) as triton,
    ):
        rows = itertools.product(options.rows, ("http", "grpc"))
        return Table(_NOTE, [_compare(model, protocol, (despina, triton), options) for model, protocol in rows])


def _compare(model: str, protocol: str, servers: tuple[Server, Server], options: Options) -> Figure:
    concurrency = ROWS[model][1]

    def measure(server: Server) -> float:
        command = [
            str(perf_analyzer.install()),
            "-m",
            model,
            "-i",
            protocol,
            "-u",
            f"127.0.0.1:{getattr(server, protocol)}",
        ]
        # Three windows, taken as they come: the rounds here do what its search for stability would.
        command += ["--async", f"--concurrency-range={concurrency}", f"-p{round(options.seconds * 200)}", "-s999"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300)
        if result.returncode or not (match := re.search(r"throughput: ([\d.]+) infer/sec", result.stdout)):
            raise BenchmarkError(f"perf_analyzer failed on {server.name}:\n{result.stdout}{result.stderr}")
        return float(match[1])

    rates = alternate(servers, measure, min(options.rounds, 3))
    details = {f"{server.name} req/s": statistics.median(values) for server, values in rates.items()}
    return Figure(f"`{model}`, {protocol}, concurrency {concurrency}", ratios(*rates.values()), "x", 1, details=details)
