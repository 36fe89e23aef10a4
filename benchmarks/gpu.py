"""Each GPU backend's served rate, as a share of what its bare runtime computes on the same device."""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from benchmarks import report, traffic, wire
from benchmarks.generator import Clients
from benchmarks.gpu_runtimes import MAX_ROWS, RUNTIMES, Direct, Subject
from benchmarks.method import BenchmarkError, Options, alternate, ratios
from benchmarks.servers import DESPINA, Server, serve
from despina.builtin.cuda.nvml import discover_gpus
from despina.testing import write_model

# (rows in a batch, instances)
SETTINGS = tuple(itertools.product((1, MAX_ROWS), (1, 2)))
DISTINCT_ROWS = 16
# GPUs multiply FP32 matrices with a 10-bit mantissa, in an order that differs between kernels.
TOLERANCE = 0.02
_NOTE = (
    "Rows a second from single-row requests over binary HTTP, as a share of the bare runtime's. That is called from "
    "host memory to host memory, on full batches, by one thread for each instance."
)


def measure(backend: str, subject: Subject, gpu: bool, options: Options) -> list[report.Figure]:
    repository = options.folder / backend
    for rows, instances in SETTINGS:
        place = "kind: KIND_GPU gpus: 0" if gpu else "kind: KIND_CPU"
        # TensorRT models batch unless max_batch_size forbids it.
        config = f'backend: "{backend}"\nmax_batch_size: {rows}\n{subject.config}'
        config += f"instance_group {{ {place} count: {instances} }}\n" + "dynamic_batching {}\n" * (rows > 1)
        write_model(repository, f"rows{rows}_instances{instances}", config, subject.files)
    directs = [subject.open(), subject.open()]
    with serve(DESPINA, repository, options.server_core) as server:
        # Threads that wait for a GPU spin, so one core would measure their contention.
        for thread in psutil.Process(server.pid).threads():
            os.sched_setaffinity(thread.id, os.sched_getaffinity(0))
        return [_share(backend, subject, server, rows, directs[:instances], options) for rows, instances in SETTINGS]


def _share(
    backend: str, subject: Subject, server: Server, rows: int, directs: Sequence[Direct], options: Options
) -> report.Figure:
    model = f"rows{rows}_instances{len(directs)}"
    batch = np.random.default_rng(0).standard_normal((rows, *subject.dims), np.float32)
    rows_sent = np.random.default_rng(1).standard_normal((DISTINCT_ROWS, 1, *subject.dims), np.float32)
    # Only the served answer knows the output's name and shape.
    ((output, shaped),) = server.post(wire.binary_call(model, {subject.input: batch[:1]})).tensors().items()
    samples = [(model, {subject.input: x}, {output: np.array(directs[0](x)).reshape(shaped.shape)}) for x in rows_sent]
    requests = traffic.pool(wire.binary_call, samples)

    def bare(direct: Direct, seconds: float) -> float:
        calls, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            direct(batch)
            calls += 1
        return calls * rows / elapsed

    def rate(served: bool, seconds: float = options.seconds) -> float:
        if served:
            # Enough for a full batch to wait while another runs.
            clients = Clients(max(4, 2 * rows * len(directs)))
            return traffic.run(server, requests, clients, seconds, tolerance=TOLERANCE).load().rate
        return sum(threads.map(bare, directs, itertools.repeat(seconds)))

    with ThreadPoolExecutor(len(directs)) as threads:
        for served in (True, False):
            rate(served, options.warm_up)
        rates = alternate((True, False), rate, options.rounds)
    label = f"{backend}, {'batching' if rows > 1 else 'no batching'}, {len(directs)} instance{'s' * (len(directs) > 1)}"
    details = {"Served": statistics.median(rates[True]), "Bare": statistics.median(rates[False])}
    return report.Figure(label, [100 * share for share in ratios(rates[True], rates[False])], "%", details=details)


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
    device = discover_gpus()[0].name if gpu else "the CPU, which says nothing about a GPU"
    print(f"- Device: {device}\n- Host: {report.machine()['Hardware']}\n", flush=True)

    figures, failed = [], []
    for backend in arguments.backends or available:
        with tempfile.TemporaryDirectory(prefix="despina-bench-") as folder:
            options = Options(arguments.rounds, arguments.seconds, (), Path(folder), max(os.sched_getaffinity(0)))
            try:
                subject = RUNTIMES[backend](options.folder, gpu, arguments.small or not gpu)
                figures += measure(backend, subject, gpu, options)
            except Exception as error:
                # The other backends' figures are still worth having.
                failed.append(backend)
                known = isinstance(error, (BenchmarkError, ImportError))
                print(f"{backend} failed: {error if known else traceback.format_exc()}\n", file=sys.stderr)
    if figures:
        print(report.Table(_NOTE, figures).markdown())
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
