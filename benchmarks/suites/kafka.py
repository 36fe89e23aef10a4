"""`tiny` fed from a Kafka backlog, against the same server's HTTP rate and against MLServer's consumer."""

import contextlib
import functools
import itertools
import json
import statistics
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import traffic, wire
from benchmarks.broker import PARTITION_BYTES, Broker
from benchmarks.method import BenchmarkError, Options, alternate, pinned, ratios
from benchmarks.peers import environments
from benchmarks.peers.hosting import clean_environment
from benchmarks.peers.processes import Family
from benchmarks.report import Figure, Table
from benchmarks.servers import DESPINA, free_ports, serve
from benchmarks.suites.http import MANY
from benchmarks.workloads import tiny

ROWS = ("http", "mlserver")
SHARE, LEAD = 50, 10

_PARTITIONS = 32
_MOST_MESSAGES = _PARTITIONS * PARTITION_BYTES // 1200  # The broker drops older ones. An answer is under 900 bytes.
_CHECKED_ANSWERS = 500
_PATIENCE = 120
_MLSERVER_BATCHING = {"unbatched": (1, 0), "batched": (64, 1)}  # Rows, and milliseconds of waiting.
_NOTE = (
    f"Messages a second through a backlog on {_PARTITIONS} partitions, from when the server is let run until "
    "the broker has every answer. librdkafka's threads share the server's core, and its broker is on the other. Each "
    f"message has its own key, and one row. HTTP has {MANY}. MLServer is at the better of batching and none."
)


@dataclass
class Feed:
    """One kind of message to one server."""

    broker: Broker
    topic: str
    server: Family
    model: str
    plain: bool = False
    rate: float = 0
    """As last measured. It sizes the next backlog."""

    def messages(self, keys: range) -> Iterator[dict[str, Any]]:
        header = "despina-model" if self.plain else "mlserver-model"
        values = [
            json.dumps({"x": inputs["x"][0].tolist()}).encode() if self.plain else wire.json_call("", inputs).body
            for inputs, _ in tiny.samples
        ]
        for key, value in zip(keys, itertools.cycle(values), strict=False):
            yield {"key": b"%d" % key, "value": value, "headers": [(header, self.model)]}

    def measure(self, seconds: float) -> float:
        count = min(max(int(self.rate * seconds), 1024), _MOST_MESSAGES)
        output = f"{self.topic}-out"
        before = self.broker.ends(output)
        self.server.suspend()
        try:
            self.broker.send(self.topic, self.messages(range(count)))
        finally:
            self.server.run_all_but()
        began = time.perf_counter()
        while (answered := sum(self.broker.ends(output)) - sum(before)) < count:
            if time.perf_counter() - began > _PATIENCE:
                raise BenchmarkError(f"only {answered} of the {count} messages on '{self.topic}' were answered")
            time.sleep(0.005)
        self.rate = count / (time.perf_counter() - began)
        self._check(self.broker.read(output, before), count)
        return self.rate

    def _check(self, answers: list[Any], count: int) -> None:
        if sorted(int(answer.key()) for answer in answers) != list(range(count)):
            raise BenchmarkError(f"the messages on '{self.topic}' were not each answered once")
        for answer in answers[:: max(count // _CHECKED_ANSWERS, 1)]:
            document = json.loads(answer.value())
            y = np.array(document["y"] if self.plain else document["outputs"][0]["data"]).reshape(1, -1)
            wire.check_answer({"y": y}, tiny.samples[int(answer.key()) % len(tiny.samples)][1], self.topic)


def _create_topics(broker: Broker, topic: str) -> None:
    broker.create(topic, _PARTITIONS)
    broker.create(f"{topic}-out", _PARTITIONS)


def _wait_until_it_answers(feed: Feed) -> None:
    """MLServer starts at the end of each partition, and so misses what is sent before it has found that."""
    deadline = time.monotonic() + _PATIENCE
    message = next(feed.messages(range(1)))
    while not all(feed.broker.ends(f"{feed.topic}-out")):
        if time.monotonic() > deadline:
            raise BenchmarkError(f"nothing answers the messages on '{feed.topic}'")
        feed.broker.send(feed.topic, ({**message, "key": b"%d" % key} for key in range(8 * _PARTITIONS)))
        time.sleep(1)
    answered = None
    while answered != (answered := feed.broker.ends(f"{feed.topic}-out")):
        time.sleep(1)


@contextlib.contextmanager
def _mlserver(broker: Broker, folder: Path, model: Path, core: int) -> Iterator[list[Feed]]:
    _create_topics(broker, "mlserver")
    folder.mkdir()
    route = {"model": str(model), "dtype": "float32", "shape": [1, -1], "raw": False}
    plan = [
        {**route, "name": name, "batch": rows, "wait_ms": wait} for name, (rows, wait) in _MLSERVER_BATCHING.items()
    ]
    (folder / "plan.json").write_text(json.dumps(plan))
    variables = clean_environment(folder) | {
        "MLSERVER_KAFKA_ENABLED": "true",
        "MLSERVER_KAFKA_SERVERS": broker.address,
        "MLSERVER_KAFKA_TOPIC_INPUT": "mlserver",
        "MLSERVER_KAFKA_TOPIC_OUTPUT": "mlserver-out",
    }
    command = [str(environments.install("mlserver")), "-m", "benchmarks.peers.apps.mlserver_app", str(free_ports(1)[0])]
    with (folder / "log").open("w") as log, pinned(core):
        process = subprocess.Popen(command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    family = Family(process.pid)
    try:
        feeds = [Feed(broker, "mlserver", family, name) for name in _MLSERVER_BATCHING]
        try:
            _wait_until_it_answers(feeds[0])
        except BenchmarkError as error:
            raise BenchmarkError(f"{error}:\n{(folder / 'log').read_text(errors='replace')[-4000:]}") from None
        family.check(core)
        yield feeds
    finally:
        family.end()
        process.wait()


def run(options: Options) -> Table:
    repository = options.folder / "models"
    tiny.write(repository, DESPINA)
    requests = traffic.real(tiny)
    # This broker holds an empty fetch for its whole time, where a real one answers as soon as a message comes.
    (properties := options.folder / "kafka.properties").write_text("fetch.wait.max.ms=20\n")
    with contextlib.ExitStack() as stack:
        broker = stack.enter_context(Broker())
        _create_topics(broker, "despina")
        flags = [f"--kafka-servers={broker.address}", f"--kafka-config={properties}"]
        flags += ["--kafka-topic-input=despina", "--kafka-topic-output=despina-out"]
        server = stack.enter_context(serve(DESPINA, repository, options.server_core, *flags))
        family = Family(server.pid)
        feeds = {form: Feed(broker, "despina", family, "tiny", form == "plain") for form in ("v2", "plain")}
        if "mlserver" in options.rows:
            model = repository / "tiny/1/model.onnx"
            peers = stack.enter_context(_mlserver(broker, options.folder / "mlserver", model, options.server_core))
            feeds |= {feed.model: feed for feed in peers}
        servers = {feed.server for feed in feeds.values()}

        def measure(seconds: float, name: str) -> float:
            with contextlib.ExitStack() as others:
                for other in servers - {feeds[name].server if name in feeds else family}:
                    other.suspend()
                    others.callback(other.run_all_but)
                if name == "http":
                    return traffic.run(server, requests, MANY, seconds).load().rate
                return feeds[name].measure(seconds)

        names = [*feeds, "http"] if "http" in options.rows else list(feeds)
        for name in 2 * names:
            measure(options.warm_up, name)
        rates = alternate(names, functools.partial(measure, options.seconds), options.rounds)

    def details(ours: str, theirs: str) -> dict[str, float]:
        return {"Despina msg/s": statistics.median(rates[ours]), "The other": statistics.median(rates[theirs])}

    figures = []
    for form in ("v2", "plain") if "http" in options.rows else ():
        shares = [100 * ratio for ratio in ratios(rates[form], rates["http"])]
        label = f"`tiny`, {form} messages, against `infer` over HTTP"
        figures.append(Figure(label, shares, "%", at_least=SHARE, details=details(form, "http")))
    if "mlserver" in options.rows:
        best = max(_MLSERVER_BATCHING, key=lambda name: statistics.median(rates[name]))
        label = f"`tiny`, v2 messages, against MLServer {environments.version('mlserver')}, {best}"
        figures.append(Figure(label, ratios(rates["v2"], rates[best]), "x", at_least=LEAD, details=details("v2", best)))
    return Table(_NOTE, figures)
