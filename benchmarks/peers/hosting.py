"""Runs one peer, with a route for each task and setting, so that it starts only once."""

import contextlib
import functools
import json
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import generator, traffic, wire
from benchmarks.method import BenchmarkError, pinned
from benchmarks.peers import environments
from benchmarks.peers.catalog import RAW, V2, Choice, Peer
from benchmarks.peers.contender import Setting, Settings
from benchmarks.peers.processes import Family
from benchmarks.peers.tasks import Task, stacked
from benchmarks.servers import free_ports

_START_SECONDS = 180


class Route:
    def __init__(self, task: Task, choice: Choice, number: int) -> None:
        self.task, self.choice, self.name = task, choice, f"{task.name}_{number}"
        self.calls = [
            traffic.vary(functools.partial(self._call, stacked(inputs)), n)
            for n, (inputs, _) in enumerate(task.samples)
        ]

    def _call(self, x: NDArray[Any], id: str) -> wire.Call:
        if self.choice.wire == V2:
            return wire.json_call(self.name, {"x": x}, id)
        if self.choice.wire == RAW:
            return wire.Call(f"/{self.name}", x.tobytes(), {"Content-Type": "application/octet-stream"})
        return wire.json_post(f"/{self.name}", {"x": x.tolist()}, id)

    def plan(self) -> dict[str, object]:
        """The fields of `apps.plan.Route`."""
        x = stacked(self.task.samples[0][0])
        return {
            "name": self.name,
            "model": self.task.model and str(self.task.model),
            "dtype": x.dtype.name,
            "shape": [*x.shape[:-1], -1],
            "raw": self.choice.wire == RAW,
            "batch": self.choice.batch,
            "wait_ms": self.choice.wait_ms,
        }

    def ask(self, port: int, limit: float) -> None:
        with wire.Connection(port) as connection:
            connection.socket.settimeout(limit)
            self._check(0, connection.exchange(self.calls[0].encode()).checked())

    def rate(self, port: int, requests: int, limit: float) -> float:
        clients = generator.Clients(self.task.connections)
        result = generator.send(port, self.calls, clients, requests=requests, limit=limit)
        result.check()
        for index, answer in traffic.spread(result.answers):
            self._check(index, wire.Reply.of(answer))
        return result.load().rate

    def _check(self, index: int, reply: wire.Reply) -> None:
        ((name, expected),) = self.task.samples[index][1].items()
        if self.choice.wire == V2:
            answer = reply.tensors()["y"]
        elif self.choice.wire == RAW:
            answer = np.frombuffer(reply.body, np.float32).reshape(expected.shape)
        else:
            answer = np.array(json.loads(reply.body))
        wire.check_answer({name: answer}, {name: expected}, self.name)


@contextlib.contextmanager
def start(peer: Peer, tasks: Sequence[Task], folder: Path, core: int) -> Iterator[Settings]:
    routes = [Route(task, choice, n) for task in tasks for n, choice in enumerate(peer.choices(task))]
    (folder / "plan.json").write_text(json.dumps([route.plan() for route in routes]))
    (port,) = free_ports(1)
    command = [str(environments.install(peer.package)), *peer.arguments.format(port=port).split()]
    with (folder / "log").open("w") as log, pinned(core):
        process = subprocess.Popen(
            command, cwd=folder, env=clean_environment(folder), stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    family = Family(process.pid)

    def run(route: Route, requests: int, limit: float) -> float:
        with family.awake(but=_pollers(folder, but=route.name)):
            return route.rate(port, requests, limit)

    try:
        deadline = time.monotonic() + _START_SECONDS
        for route in routes:
            while True:
                family.run_all_but(_pollers(folder, but=route.name))
                try:
                    route.ask(port, 2)
                    break
                except (OSError, BenchmarkError) as error:
                    if process.poll() is not None or time.monotonic() > deadline:
                        output = (folder / "log").read_text(errors="replace")[-4000:]
                        raise BenchmarkError(f"{peer.name} did not start: {error}\n{output}") from None
                    time.sleep(0.1)
        family.check(core)
        family.suspend()
        yield {
            task.name: [Setting(r.choice.label, functools.partial(run, r)) for r in routes if r.task is task]
            for task in tasks
        }
    finally:
        family.end()
        process.wait()


def _pollers(folder: Path, but: str) -> list[int]:
    """The workers of other routes that have said that they poll."""
    marks = (path.stem.split(".") for path in folder.glob("*.poller"))
    return [int(pid) for route, pid in marks if route != but]


def clean_environment(folder: Path) -> dict[str, str]:
    """Nothing of the user's is passed on that could name a tracing server, a proxy or another address."""
    return {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(Path(__file__).parents[2]),
        **dict.fromkeys(("PEER_FOLDER", "HOME", "TMPDIR"), str(folder)),
        "ORT_DISABLE_TELEMETRY": "1",
        "BENTOML_DO_NOT_TRACK": "True",
        "OPENBLAS_NUM_THREADS": "1",
    }
