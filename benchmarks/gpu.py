"""How busy the server keeps a GPU: each backend's served rate, against its bare runtime's on the same device."""

import argparse
import collections
import contextlib
import os
import re
import statistics
import sys
import tempfile
import traceback
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks import gpu_traffic, report, wire
from benchmarks.gpu_monitor import Monitor
from benchmarks.gpu_runtimes import MAX_ROWS, RUNTIMES, Subject
from benchmarks.gpu_traffic import ENSEMBLE, SETTINGS, Rate, Traffic, model_name
from benchmarks.method import BenchmarkError, alternate, ratios
from benchmarks.report import Figure
from benchmarks.servers import DESPINA, Server
from despina.builtin.cuda.nvml import discover_gpus
from despina.testing import ServerProcess

SHARED_MEMORY = "shared memory"
_BATCHED = (MAX_ROWS, 1)
_NOTE = (
    "Rates are rows a second, from single-row requests over binary HTTP. The bare runtime is called from host memory "
    "to host memory, on full batches, by one thread for each instance. A load generator that is near 100% busy sets "
    "the pace itself."
)


class Measurement:
    """One model's contenders: each setting served and bare, the ensemble, and CUDA shared memory."""

    def __init__(self, uuid: str | None, traffic: Traffic, contenders: Mapping[Hashable, Rate]) -> None:
        self._traffic, self._contenders = traffic, contenders
        self._monitors = {key: Monitor(uuid) for key in contenders}
        self._rates: Mapping[Hashable, Sequence[float]] = {}

    def run(self, rounds: int, seconds: float) -> None:
        def measure(key: Hashable) -> float:
            with self._monitors[key].watching(seconds):
                return self._contenders[key](seconds)

        # A runtime chooses its kernels when it first meets a batch's size.
        for rate in self._contenders.values():
            rate(seconds)
        self._rates = alternate(self._contenders, measure, rounds)

    def figures(self) -> Iterator[Figure]:
        for rows, instances in SETTINGS:
            label = f"Share of bare, {_batching(rows)}, {instances} instance{'s' * (instances > 1)}"
            yield self._share(label, (rows, instances), ("bare", rows, instances), 90 if rows > 1 else None)
        yield Figure("Gain from batching", ratios(self._rates[_BATCHED], self._rates[1, 1]), "x", at_least=5)
        for rows in (1, MAX_ROWS):
            gains = ratios(self._rates[rows, 2], self._rates[rows, 1])
            yield Figure(f"Gain from a second instance, {_batching(rows)}", gains, "x")
        if ENSEMBLE in self._rates:
            yield self._share("Three-step ensemble, as a share of the same work in one model", ENSEMBLE, _BATCHED)
        if SHARED_MEMORY in self._rates:
            yield self._share("Share of bare, CUDA shared memory", SHARED_MEMORY, ("bare", *_BATCHED))

    def _share(self, label: str, ours: Hashable, theirs: Hashable, target: float | None = None) -> Figure:
        rate, monitor = statistics.median(self._rates[ours]), self._monitors[ours]
        details: dict[str, float | str] = {"Served": rate, "Against": statistics.median(self._rates[theirs])}
        if (utilization := monitor.mean("utilization")) is not None:
            details["GPU utilization"] = f"{utilization:.0f}%"
        if (sent := monitor.mean("sent")) is not None:
            details["PCIe KB from the GPU, a row"] = sent / rate
        details["Generator busy"] = f"{self._traffic.busy[self._contenders[ours]]:.0%}"
        shares = [100 * share for share in ratios(self._rates[ours], self._rates[theirs])]
        return Figure(label, shares, "%", at_least=target, details=details)


def _batching(rows: int) -> str:
    return "batching" if rows > 1 else "no batching"


def _port(address: str) -> int:
    return int(address.rpartition(":")[2])


def _host_copies(process: ServerProcess, requests: int) -> Figure:
    """From the server's own counts of the tensors that its workers handed on."""
    with wire.Connection(_port(process.metrics)) as connection:
        page = connection.exchange(b"GET /metrics HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n").checked().body.decode()
    counts: dict[str, float] = collections.defaultdict(float)
    for kind, value in re.findall(r'^despina_cuda_(\w+)_total\{.*model="step.*\} (\S+)$', page, re.MULTILINE):
        counts[kind] += float(value) / requests
    details = {"By CUDA IPC": counts["ipc_tensors"], "Steps started early": counts["early_steps"]}
    return Figure("Tensors through the host between steps, a request", [counts["ipc_fallbacks"]], "", None, 0, details)


def measure(
    backend: str, subject: Subject, uuid: str | None, folder: Path, rounds: int, seconds: float
) -> list[Figure]:
    gpu_traffic.write_repository(folder / "models", backend, subject, uuid is not None)
    directs = [subject.open(), subject.open()]
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(ServerProcess(folder / "models", "--allow-client-shm=true"))
        server = Server(DESPINA, process.process.pid, _port(process.http), _port(process.grpc), 0)
        try:
            traffic = Traffic(server, subject, directs[0])
            contenders: dict[Hashable, Rate] = {}
            for rows, instances in SETTINGS:
                batch = np.resize(subject.rows, (rows, *subject.rows.shape[1:]))
                contenders[rows, instances] = traffic.over_http(model_name(rows, instances), rows, instances)
                contenders["bare", rows, instances] = gpu_traffic.bare(directs[:instances], batch)
            if subject.steps:
                contenders[ENSEMBLE] = traffic.over_http(ENSEMBLE, MAX_ROWS, len(subject.steps) - 1)
            if uuid is not None:
                contenders[SHARED_MEMORY] = stack.enter_context(
                    traffic.in_cuda_memory(model_name(*_BATCHED), *_BATCHED)
                )
            measurement = Measurement(uuid, traffic, contenders)
            measurement.run(rounds, seconds)
        except Exception:
            print(f"The end of the server's log:\n{process.log[-4000:]}", file=sys.stderr)
            raise
        figures = list(measurement.figures())
        if subject.steps and uuid is not None:
            figures.append(_host_copies(process, server.inferences(ENSEMBLE)))
        return figures


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("backends", nargs="*", metavar="BACKEND", help=f"{', '.join(RUNTIMES)} (default: all)")
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu", help="cpu only tries the benchmark out")
    parser.add_argument("--small", action="store_true", help="use tiny models, as --device cpu does")
    parser.add_argument("--rounds", type=int, default=5, help="how often each figure is measured (default: 5)")
    parser.add_argument("--seconds", type=float, default=2, help="the length of one measurement (default: 2)")
    arguments = parser.parse_intermixed_args()
    gpu = arguments.device == "gpu"
    available = [name for name in RUNTIMES if gpu or name != "tensorrt"]
    if unknown := set(arguments.backends) - set(available):
        parser.error(f"{', '.join(unknown)} cannot be measured on a {arguments.device}; choose from {available}")
    if arguments.rounds < 1 or arguments.seconds < 0.1:
        parser.error("--rounds must be at least 1, and --seconds at least 0.1")
    if gpu and not discover_gpus():
        print("No NVIDIA GPU was found, so there is nothing to measure.", file=sys.stderr)
        return 1
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    uuid = discover_gpus()[0].uuid if gpu else None
    device = discover_gpus()[0].name if gpu else "the CPU, which says nothing about a GPU"
    print(f"- Device: {device}\n- Host: {report.machine()['Hardware']}\n\n{_NOTE}\n", flush=True)

    failed, small = False, arguments.small or not gpu
    for backend in arguments.backends or available:
        for name, make in RUNTIMES[backend].items():
            title = f"**{name}{', cut down,' if small else ''} on {backend}**"
            with tempfile.TemporaryDirectory(prefix="despina-bench-") as folder:
                try:
                    subject = make(Path(folder), gpu, small)
                    figures = measure(backend, subject, uuid, Path(folder), arguments.rounds, arguments.seconds)
                except Exception as error:
                    # The other models' figures are still worth having.
                    failed, known = True, isinstance(error, (BenchmarkError, ImportError))
                    print(f"{title} failed: {error if known else traceback.format_exc()}\n", file=sys.stderr)
                else:
                    print(report.Table(title, figures).markdown() + "\n", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
