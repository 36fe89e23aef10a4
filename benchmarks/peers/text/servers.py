"""Starts each server with the models that a run needs. All have the same routes, and get the same requests."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import wire, workloads
from benchmarks.method import BenchmarkError
from benchmarks.peers import environments
from benchmarks.peers.hosting import clean_environment
from benchmarks.peers.processes import Family
from benchmarks.peers.text.loads import TextLoad
from benchmarks.peers.text.models import EMBEDDER, INFINITY, RERANKER, TextModel
from benchmarks.servers import free_ports

SENTENCE_TRANSFORMERS = "sentence-transformers"
_START_SECONDS = 600
_DESPINA = (sys.executable, "-m", "despina")


@dataclass(frozen=True)
class Command:
    words: Sequence[str | Path]
    """`{port}` stands for the port."""
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Running:
    port: int
    family: Family
    seconds_to_ready: float
    """Until every model had answered a request."""


def despina(models: Sequence[TextModel], folder: Path, int8: bool) -> Command:
    # An installed server starts from cached bytecode.
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    paths: list[str | Path] = [model.pinned for model in models]
    if int8:
        paths = [repository := folder / "models"]
        for model in models:
            command = [*_DESPINA, "add", model.pinned, f"--model-repository={repository}"]
            if (result := subprocess.run(command, env=environment, capture_output=True, text=True)).returncode:
                raise BenchmarkError(result.stderr)
            with (repository / model.name / "config.pbtxt").open("a") as config:
                config.write(workloads.parameters({"precision": "int8"}))
    ports = ("--host=127.0.0.1", "--http-port={port}", "--grpc-port=0", "--metrics-port=0")
    return Command([*_DESPINA, "serve", *paths, *ports], environment)


def infinity(models: Sequence[TextModel], folder: Path, int8: bool, batch: int) -> Command:
    words: list[str | Path] = [environments.install(INFINITY).with_name("infinity_emb"), "v2", "--host=127.0.0.1"]
    words += ["--port={port}", "--url-prefix=/v1", "--log-level=warning", "--engine=optimum", "--device=cpu"]
    words += ["--pooling-method=mean", f"--batch-size={batch}", "--no-model-warmup", "--no-trust-remote-code"]
    for model in models:
        # It chooses among the ONNX files that it finds, and writes an optimized one beside them.
        copy = folder / model.name
        shutil.copytree(model.onnx_folder, copy, ignore=shutil.ignore_patterns("onnx"))
        shutil.copy(model.onnx_file(int8), copy)
        words += [f"--model-id={copy}", f"--served-model-name={model.name}"]
    return Command(words, _offline(folder))


def sentence_transformers(folder: Path) -> Command:
    python, app = environments.install(SENTENCE_TRANSFORMERS), "benchmarks.peers.apps.sentence_transformers_app"
    return Command([python, "-m", app, "{port}", EMBEDDER.folder, RERANKER.folder], _offline(folder))


def _offline(folder: Path) -> dict[str, str]:
    switches = ("DO_NOT_TRACK", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY")
    environment = clean_environment(folder) | dict.fromkeys(switches, "1") | {"INFINITY_ANONYMOUS_USAGE_STATS": "0"}
    del environment["OPENBLAS_NUM_THREADS"]
    return environment


@contextlib.contextmanager
def start(command: Command, models: Sequence[TextModel], folder: Path) -> Iterator[Running]:
    (port,), firsts = free_ports(1), [TextLoad(model, "single", 1).calls[0] for model in models]
    words = [str(word).replace("{port}", str(port)) for word in command.words]
    with (folder / "log").open("w") as log:
        began = time.perf_counter()
        process = subprocess.Popen(
            words, cwd=folder, env=command.environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    family = Family(process.pid)
    try:
        while firsts:
            try:
                with wire.Connection(port) as connection:
                    reply = connection.exchange(firsts[-1].encode())
                if reply.status != 503:
                    reply.checked()
                    firsts.pop()
                    continue
            except OSError:
                pass
            if process.poll() is not None or time.perf_counter() - began > _START_SECONDS:
                raise BenchmarkError(f"it did not start:\n{(folder / 'log').read_text(errors='replace')[-4000:]}")
            time.sleep(0.01)
        running = Running(port, family, time.perf_counter() - began)
        family.check(*os.sched_getaffinity(0))
        yield running
    finally:
        family.end()
        process.wait()
