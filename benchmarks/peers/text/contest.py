"""Measures every contender on every row, in alternating rounds, and sets the figures against their targets."""

import argparse
import contextlib
import functools
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import generator, report, wire
from benchmarks.method import BenchmarkError, alternate, ratios
from benchmarks.peers import environments
from benchmarks.peers.results import BARE
from benchmarks.peers.text import servers
from benchmarks.peers.text.loads import SHAPES, TextLoad
from benchmarks.peers.text.models import EMBEDDER, INFINITY, MODELS, TextModel
from benchmarks.peers.text.runtime import BareRuntime
from benchmarks.report import Figure, Table, number
from benchmarks.servers import DESPINA

PEER, LIBRARY, INT8 = "Infinity", "sentence-transformers", ", int8"
CONTENDERS = (DESPINA, PEER, LIBRARY, BARE, DESPINA + INT8, PEER + INT8, BARE + INT8)
# How far a value may be from ONNX Runtime's in FP32, without and with int8. It is there to catch a wrong answer.
_TOLERANCES = (2e-3, 0.25)
_CHECKED_TEXTS = 64

Setting = Callable[[TextLoad, int], float]
"""Sends all of a load's requests so many times, and returns the texts a second."""


class Checker:
    """Compares the answers to a load's first requests with the runtime's, and keeps each contender's largest error."""

    def __init__(self) -> None:
        self.errors: dict[tuple[str, TextLoad], float] = {}
        self._runtime = functools.cache(lambda model: BareRuntime(model, False, 1))
        self._expected = functools.cache(lambda load, request: self._runtime(load.model).answer(load, request))

    def check(self, name: str, load: TextLoad, answers: Mapping[int, bytes]) -> None:
        for request in range(min(len(load.requests), _CHECKED_TEXTS // SHAPES[load.shape][1])):
            answer: NDArray[Any] = load.read(wire.Reply.of(answers[request]))
            expected = self._expected(load, request)
            error = float(np.abs(answer - expected).max()) if answer.shape == expected.shape else math.inf
            # Infinity's ONNX reranker passes no token types, so its scores are wrong. It does the same work.
            tolerance = 1 if name.startswith(PEER) and load.model.reranks else _TOLERANCES[name.endswith(INT8)]
            if not error <= tolerance:
                raise BenchmarkError(f"{name} is off by {error:.2g} on {load.about}")
            self.errors[name, load] = max(error, self.errors.get((name, load), 0))


@contextlib.contextmanager
def _settings(name: str, models: Sequence[TextModel], folder: Path, checker: Checker) -> Iterator[dict[str, Setting]]:
    """Starts a contender. It uses the cores only while one of its settings runs."""
    kind, int8 = name.removesuffix(INT8), name.endswith(INT8)
    if kind == BARE:
        runtime = functools.cache(lambda model, threads: BareRuntime(model, int8, threads))

        def bare(threads: int, load: TextLoad, passes: int) -> float:
            return runtime(load.model, threads).rate(load, passes)

        cores = len(os.sched_getaffinity(0))
        yield {"a batch on each core": functools.partial(bare, 1), "one batch on all": functools.partial(bare, cores)}
        return

    def send(running: servers.Running, load: TextLoad, passes: int) -> float:
        clients = generator.Clients(min(load.clients, len(load.calls)))
        with running.family.awake():
            run = generator.send(running.port, load.calls, clients, requests=passes * len(load.calls), limit=600)
        run.check()
        checker.check(name, load, run.answers)
        return passes * len(load.encodings) / run.seconds

    commands: dict[str, Callable[[Path], servers.Command]]
    if kind == DESPINA:
        commands = {"its defaults": functools.partial(servers.despina, models, int8=int8)}
    elif kind == PEER:
        commands = {
            f"batches of {batch}": functools.partial(servers.infinity, models, int8=int8, batch=batch)
            for batch in ((8,) if int8 else (8, 32))
        }
    else:
        commands = {"batches of 8": servers.sentence_transformers}
    with contextlib.ExitStack() as stack:
        settings: dict[str, Setting] = {}
        for label, command in commands.items():
            home = Path(tempfile.mkdtemp(dir=folder))
            running = stack.enter_context(servers.start(command(home), models, home))
            running.family.suspend()
            settings[label] = functools.partial(send, running)
        yield settings


def _race(
    contenders: Mapping[str, Mapping[str, Setting]], load: TextLoad, rounds: int, seconds: float
) -> tuple[Mapping[str, Sequence[float]], dict[str, str]]:
    """Each contender's rates, and the setting that was best in one pass. That pass also warms it up."""
    chosen, passes = {}, {}
    for name, settings in contenders.items():
        trial = {label: setting(load, 1) for label, setting in settings.items()}
        chosen[name] = max(trial, key=trial.__getitem__)
        passes[name] = max(1, round(trial[chosen[name]] * seconds / len(load.encodings)))
    return alternate(contenders, lambda name: contenders[name][chosen[name]](load, passes[name]), rounds), chosen


def _targets(load: TextLoad, rates: Mapping[str, Sequence[float]]) -> Iterator[Figure]:
    for ours, theirs, least in (
        (DESPINA, PEER, 1.2 if load.shape == "lists" else 1.3),
        (DESPINA, BARE, 0.9),
        (DESPINA, LIBRARY, None),
        (DESPINA + INT8, DESPINA, 1.4),
        (DESPINA + INT8, PEER + INT8, None),
    ):
        if ours in rates and theirs in rates:
            yield Figure(f"{load.about}: {ours} to {theirs}", ratios(rates[ours], rates[theirs]), "x", at_least=least)


def _start_up(folder: Path, rounds: int) -> list[Figure]:
    """The first start fills the caches, and does not count."""
    seconds, megabytes = [], []
    for _ in range(1 + rounds):
        with servers.start(servers.despina([EMBEDDER], folder, False), [EMBEDDER], folder) as running:
            seconds.append(running.seconds_to_ready)
            megabytes.append(sum(process.memory_info().rss for process in running.family.members()) / 1e6)
    return [
        Figure(f"{EMBEDDER.name}: from `despina serve` to the first answer", seconds[1:], " s", at_most=2),
        Figure(f"{EMBEDDER.name}: the resident memory of all processes then", megabytes[1:], " MB", at_most=350),
    ]


def measure(arguments: argparse.Namespace) -> tuple[dict[str, str], list[Table]]:
    """The setup, a table of rates, and one of targets."""
    generator.build()
    names = [name for name in CONTENDERS if name.removesuffix(INT8) in (BARE, *arguments.servers)]
    models, started, checker = [MODELS[name] for name in arguments.models], time.monotonic(), Checker()
    setup = {key: text for key, text in report.machine().items() if key != "Baseline"}
    setup["Peers"] = ", ".join(f"{it} {environments.version(it)}" for it in (INFINITY, servers.SENTENCE_TRANSFORMERS))
    setup["Method"] = (
        f"medians of {arguments.rounds} alternating rounds, each of whole passes over {arguments.texts} texts for "
        f"about {arguments.seconds:g} s; the server and its load share {len(os.sched_getaffinity(0))} cores"
    )
    rows, targets = [], []
    with contextlib.ExitStack() as stack:
        folder, contenders = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="peers-"))), {}
        if DESPINA in names and EMBEDDER in models:
            targets += _start_up(folder, arguments.rounds)
        for name in names:
            try:
                contenders[name] = stack.enter_context(_settings(name, models, folder, checker))
            except BenchmarkError as error:
                raise BenchmarkError(f"{name}: {error}") from None
            print(f"{time.monotonic() - started:3.0f} s: {name} is ready", file=sys.stderr)
        for load in (TextLoad(model, shape, arguments.texts) for model in models for shape in SHAPES):
            rates, chosen = _race(contenders, load, arguments.rounds, arguments.seconds)
            for name, samples in rates.items():
                worst = checker.errors.get((name, load))
                details = {"Setting": chosen[name], "Largest error": "" if worst is None else f"{worst:.1g}"}
                rows.append(Figure(f"{load.about}: {name}", samples, "/s", details=details))
            targets += _targets(load, rates)
            medians = "; ".join(f"{name} {number(statistics.median(samples))}" for name, samples in rates.items())
            print(f"{time.monotonic() - started:3.0f} s: {load.about}: {medians}", file=sys.stderr)
    return setup, [Table("Texts a second.", rows), Table("Ratios are taken within each round.", targets)]
