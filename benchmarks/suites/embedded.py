"""The in-process interfaces: the C API against Triton's, the Python module against `despina.Server`, and leaks."""

import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tritonserver

import despina
from benchmarks import workloads
from benchmarks.comparison import BASELINE_NOTE
from benchmarks.embedding import programs
from benchmarks.method import BenchmarkError, Options, alternate, pinned, ratios
from benchmarks.report import Figure, Table
from benchmarks.servers import DESPINA, TRITON

ROWS = ("c-64", "c-1", "python", "memory-python", "memory-c", "memory-java")

_MODEL = workloads.tiny
_MILLION = 1_000_000
_WARM_UP = 100_000  # Requests before memory is first read.
_LONG = 3600  # Seconds.
_NOTE = (
    f"All on `tiny`. A program and its server share one core, and every answer is checked. {BASELINE_NOTE} Memory is "
    f"what a million requests at concurrency 64 add to the process, after {_WARM_UP:,} others."
)


def run(options: Options) -> Table:
    folder = options.folder
    for server in (DESPINA, TRITON):
        _MODEL.write(folder / server, server)
    np.array([(inputs["x"], answer["y"]) for inputs, answer in _MODEL.samples]).tofile(folder / "samples")
    programs.compile_c(programs.HERE / "load.c", programs.build_c_api(folder / "c"))
    figures = []
    with pinned(options.server_core):
        for row in options.rows:
            kind, _, detail = row.partition("-")
            if kind == "c":
                figures.append(_against_triton(int(detail), options))
            else:
                figures.append(_lone_call(options) if kind == "python" else _memory(detail, options))
    return Table(_NOTE, figures)


def _arguments(options: Options, server: str, concurrency: int, backends: object = "none") -> list[str]:
    folder, width = options.folder, _MODEL.input_dims[0]
    return list(map(str, (folder / server, backends, _MODEL.name, folder / "samples", width, concurrency)))


def _against_triton(concurrency: int, options: Options) -> Figure:
    backends, variables = programs.on_triton(options.folder / f"triton-{concurrency}")
    program = options.folder / "c/load"
    with (
        programs.loader([program, *_arguments(options, DESPINA, concurrency)]) as ours,
        programs.loader([program, *_arguments(options, TRITON, concurrency, backends)], variables) as theirs,
    ):
        loaders = {DESPINA: ours, TRITON: theirs}

        def measure(name: str, seconds: float = options.seconds) -> float:
            run = loaders[name](100 * _MILLION, seconds)
            return run.requests / run.seconds

        for name in loaders:
            measure(name, options.warm_up)
        rates = alternate(loaders, measure, options.rounds)
    details = {f"{name} req/s": statistics.median(values) for name, values in rates.items()}
    label = f"The C API against Triton's, concurrency {concurrency}"
    return Figure(label, ratios(*rates.values()), "x", 1 if concurrency == 64 else None, details=details)


def _lone_call(options: Options) -> Figure:
    repository = options.folder / DESPINA
    with despina.Server(repository) as direct, contextlib.ExitStack() as stack:
        server = tritonserver.Server(model_repository=str(repository)).start()
        stack.callback(server.stop)
        model = server.model(_MODEL.name)
        calls: dict[str, Callable[[Any], Any]] = {
            "tritonserver": lambda inputs: np.from_dlpack(next(model.infer(inputs=inputs)).outputs["y"]),
            "despina.Server": lambda inputs: direct.infer(_MODEL.name, inputs)["y"],
        }

        def measure(name: str, seconds: float = options.seconds) -> float:
            call, times, end = calls[name], [], time.perf_counter() + seconds
            for inputs, answer in itertools.cycle(_MODEL.samples):
                started = time.perf_counter()
                y = call(inputs)
                times.append(time.perf_counter() - started)
                if not np.abs(y - answer["y"]).max() < 1e-3:
                    raise BenchmarkError(f"{name} gave a wrong answer")
                if started > end:
                    break
            return 1e6 * statistics.median(times)

        for name in calls:
            measure(name, options.warm_up)
        medians = alternate(calls, measure, options.rounds)
    added = [ours - theirs for ours, theirs in zip(*medians.values(), strict=True)]
    details = {f"{name} µs": statistics.median(values) for name, values in medians.items()}
    return Figure("What `tritonserver` adds to a lone call", added, " µs", at_most=20, details=details)


def _memory(language: str, options: Options) -> Figure:
    command = [str(options.folder / "c/load")]
    if language == "python":
        command = [sys.executable, "-P", str(programs.HERE / "load.py")]
    elif language == "java":
        command = [*programs.compile_java([programs.HERE / "Load.java"], options.folder / "c"), "Load"]
    with programs.loader([*command, *_arguments(options, DESPINA, 64)]) as load:
        before, after = load(_WARM_UP, _LONG), load(_MILLION, _LONG)
    growth = (after.resident_bytes - before.resident_bytes) / 2**20
    details = {f"{DESPINA} req/s": after.requests / after.seconds, "MiB after": after.resident_bytes / 2**20}
    return Figure(f"Growth of memory, {language.capitalize()}", [growth], " MiB", at_most=8, details=details)
