"""A batched function behind plain JSON, against Mosec, LitServe and BentoML, each at its best setting."""

import contextlib
import functools
import json
import math
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import generator, traffic, wire
from benchmarks.functions import task
from benchmarks.method import BenchmarkError, Options, alternate, pinned, ratios
from benchmarks.peers import environments
from benchmarks.peers.hosting import clean_environment
from benchmarks.peers.processes import Family
from benchmarks.report import Figure, Table
from benchmarks.servers import DESPINA, free_ports

CLIENTS = generator.Clients(64)
_APPS = Path(task.__file__).parent
_START_SECONDS = 180
_NOTE = (
    f"Despina's rate as a multiple of each server's, at {CLIENTS}, on texts that all differ. Each runs the same "
    "function in one worker, with the batching that did best in a trial. `Lines` counts those of the file in "
    "benchmarks/functions that are neither blank nor a comment."
)


@dataclass(frozen=True)
class Contender:
    name: str
    arguments: str
    """For its Python."""
    path: str
    batchings: tuple[tuple[int, int], ...]
    """The batch sizes to try, each with its wait in milliseconds."""
    target: float | None = None
    takes_list: bool = False
    """Whether a request and its answer are lists of one."""

    @property
    def lines(self) -> int:
        lines = map(str.strip, (_APPS / f"{self.name.lower()}_app.py").read_text().splitlines())
        return sum(1 for line in lines if line and not line.startswith("#"))


OURS = Contender(
    DESPINA,
    "-m despina serve {apps}/despina_app.py --http-port={port} --grpc-port=0 --metrics-port=0",
    "/v2/models/sentiment/predict",
    ((64, 0), (32, 1)),
)
PEERS = {
    "mosec": Contender(
        "Mosec",
        "-m benchmarks.functions.mosec_app --address=127.0.0.1 --port={port} --log-level=error --timeout=30000",
        "/inference",
        ((16, 1), (32, 1), (64, 1), (32, 10), (64, 10)),
        target=1,
    ),
    "litserve": Contender(
        "LitServe", "-m benchmarks.functions.litserve_app", "/predict", ((16, 1), (64, 5), (32, 50)), target=10
    ),
    # It chooses its own wait, and may do better with no batching at all.
    "bentoml": Contender(
        "BentoML",
        "-m bentoml serve benchmarks.functions.bentoml_app:Sentiment --host=127.0.0.1 --port={port}",
        "/sentiment",
        ((1, 0), (64, 0)),
        target=10,
        takes_list=True,
    ),
}
ROWS = tuple(PEERS)


def _text(number: int, id: str) -> str:
    """The id is one more word, which is new each time that the request is sent."""
    chance = random.Random(number)
    return " ".join([*chance.choices(list(task.LEXICON), k=chance.randint(4, 40)), id])


def _call(contender: Contender, number: int, id: str) -> wire.Call:
    text = _text(number, id)
    body = json.dumps({"text": [text] if contender.takes_list else text}).encode()
    return wire.Call(contender.path, body, {"Content-Type": "application/json"}, id)


class _Running:
    """One contender at one setting. It is suspended between measurements, since some workers poll."""

    def __init__(self, contender: Contender, label: str, port: int, family: Family) -> None:
        self.contender, self.label, self._port, self._family = contender, label, port, family
        self._calls = [traffic.vary(functools.partial(_call, contender, number), number) for number in range(1024)]

    def ask(self) -> None:
        with wire.Connection(self._port) as connection:
            connection.socket.settimeout(5)
            self._check(0, connection.exchange(self._calls[0].encode()).checked())

    def rate(self, seconds: float) -> float:
        with self._family.awake():
            result = generator.send(self._port, self._calls, CLIENTS, seconds=seconds)
        result.check()
        for number, answer in traffic.spread(result.answers):
            self._check(number, wire.Reply.of(answer))
        return result.load().rate

    def _check(self, number: int, reply: wire.Reply) -> None:
        answer, (expected,) = json.loads(reply.body), task.sentiments([_text(number, "id")])
        if not math.isclose(answer[0] if self.contender.takes_list else answer, expected):
            raise BenchmarkError(f"{self.contender.name} answered {answer}, not {expected}")


@contextlib.contextmanager
def _start(contender: Contender, batch: int, wait_ms: int, options: Options) -> Iterator[_Running]:
    (port,) = free_ports(1)
    folder = options.folder / str(port)
    folder.mkdir()
    python = sys.executable if contender is OURS else str(environments.install(contender.name.lower()))
    command = [python, *(word.format(port=port, apps=_APPS) for word in contender.arguments.split())]
    variables = clean_environment(folder) | {"BATCH": str(batch), "WAIT_MS": str(wait_ms), "PORT": str(port)}
    with (folder / "log").open("w") as log, pinned(options.server_core):
        process = subprocess.Popen(command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    family = Family(process.pid)
    try:
        label = f"batches of {batch}" if batch > 1 else "unbatched"
        running = _Running(contender, f"{label} within {wait_ms} ms" if wait_ms else label, port, family)
        deadline = time.monotonic() + _START_SECONDS
        while True:
            try:
                running.ask()
                break
            except (OSError, BenchmarkError) as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    output = (folder / "log").read_text(errors="replace")[-4000:]
                    raise BenchmarkError(f"{contender.name} did not start: {error}\n{output}") from None
                time.sleep(0.1)
        family.check(options.server_core)
        running.rate(options.warm_up)
        yield running
    finally:
        family.end()
        process.wait()


def run(options: Options) -> Table:
    peers = [PEERS[row] for row in options.rows]
    with contextlib.ExitStack() as stack:
        best = {}
        for contender in (OURS, *peers):
            settings = [stack.enter_context(_start(contender, *each, options)) for each in contender.batchings]
            trials = alternate(settings, lambda each: each.rate(options.seconds / 4), min(options.rounds, 2))
            best[contender] = max(trials, key=lambda each: max(trials[each]))
        rates = alternate(best, lambda contender: best[contender].rate(options.seconds), options.rounds)
    figures = []
    for peer in peers:
        details: dict[str, float | str] = {
            "Despina req/s": statistics.median(rates[OURS]),
            "Its req/s": statistics.median(rates[peer]),
            "Despina's setting": best[OURS].label,
            "Its setting": best[peer].label,
        }
        lines = Figure("Lines, against its own", [OURS.lines], "", at_most=peer.lines)
        label = f"{peer.name} {environments.version(peer.name.lower())}"
        figures.append(Figure(label, ratios(rates[OURS], rates[peer]), "x", peer.target, details=details, also=lines))
    return Table(_NOTE, figures)
