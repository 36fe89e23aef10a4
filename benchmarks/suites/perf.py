"""`despina perf` against perf_analyzer and the benchmarks' own load generator, each loading the baseline Triton."""

import csv
import subprocess
import sys
from pathlib import Path

from benchmarks import perf_analyzer, traffic, wire
from benchmarks.generator import Clients
from benchmarks.method import BenchmarkError, Load, Options, alternate, ratios, speedups
from benchmarks.report import Figure, Table
from benchmarks.rpc import grpc_call
from benchmarks.servers import TRITON, Server, serve
from benchmarks.workloads import mlp, tiny

ROWS = ("mlp-http", "mlp-grpc", "tiny-http", "tiny-grpc")
MODELS = {"mlp": mlp, "tiny": tiny}
GENERATOR = "the generator"
CLIENTS = {"mlp": 16, "tiny": 64}


def _measure(program: list[str], server: Server, row: str, seconds: float, file: Path) -> Load:
    """The two programs take the same flags and write the same columns."""
    model, _, protocol = row.partition("-")
    flags = ["-m", model, "-i", protocol, "-u", f"127.0.0.1:{getattr(server, protocol)}", "-f", str(file)]
    flags += ["--concurrency-range", str(CLIENTS[model]), "-p", str(round(seconds * 250)), "-s", "999"]
    file.unlink(missing_ok=True)
    result = subprocess.run([*program, *flags], capture_output=True, text=True, timeout=120)
    if result.returncode or not file.exists():
        raise BenchmarkError(f"{program[-1]} failed:\n{result.stdout}{result.stderr}")
    (cells,) = csv.DictReader(file.read_text().splitlines())
    return Load(float(cells["Inferences/Second"]), *(float(cells[f"p{each} latency"]) / 1000 for each in (50, 99)))


def _row(server: Server, row: str, options: Options) -> list[Figure]:
    model, _, protocol = row.partition("-")

    def measure(name: str) -> Load:
        if name == GENERATOR:
            # The other two repeat one request, so this one does too.
            requests = traffic.repeated(MODELS[model], grpc_call if protocol == "grpc" else wire.binary_call)
            return traffic.run(server, requests, Clients(CLIENTS[model]), options.seconds * 0.75).load()
        program = [sys.executable, "-m", "despina", "perf"] if name == "perf" else [str(perf_analyzer.install())]
        return _measure(program, server, row, options.seconds, options.folder / "figures.csv")

    loads = alternate(("perf", GENERATOR, *["perf_analyzer"] * (model == "mlp")), measure, options.rounds)
    ours = Load.median(loads["perf"])

    def throughput(rival: str, least: float | None = None, most: float | None = None) -> Figure:
        details = {"perf": ours.rate, "The other": Load.median(loads[rival]).rate}
        shares = speedups(loads["perf"], loads[rival])
        return Figure(f"`{row}`: throughput against {rival}'s", shares, "x", least, most, details)

    if model == "tiny":
        return [throughput(GENERATOR, 0.9)]
    medians = ratios(*([load.p50_ms for load in loads[name]] for name in ("perf", "perf_analyzer")))
    details = {"perf": ours.p50_ms, "The other": Load.median(loads["perf_analyzer"]).p50_ms}
    latency = Figure(f"`{row}`: median latency against perf_analyzer's", medians, "x", 0.9, 1.1, details)
    # Where the two disagree, a third client tells which of them is slowed by its own work.
    return [throughput("perf_analyzer", 0.9, 1.1), latency, throughput(GENERATOR)]


def run(options: Options) -> Table:
    for workload in MODELS.values():
        workload.write(options.folder / "models", TRITON)
    with serve(TRITON, options.folder / "models", options.server_core) as server:
        figures = [figure for row in options.rows for figure in _row(server, row, options)]
    return Table(
        f"The baseline Triton under {CLIENTS['mlp']} clients on `mlp` and {CLIENTS['tiny']} on `tiny`, where the "
        "generator's rate stands for saturation. The last columns are in requests a second, or in milliseconds.",
        figures,
    )
