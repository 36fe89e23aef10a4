"""Despina and Triton, which serve the same repository: with and without batching, over HTTP and over gRPC."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import servers, traffic, wire, workloads
from benchmarks.generator import Clients
from benchmarks.peers.contender import Setting, Settings
from benchmarks.peers.processes import Family
from benchmarks.peers.tasks import Task
from benchmarks.rpc import grpc_call
from despina.testing import write_model

_BATCHING = {
    "batched": "dynamic_batching {}\n",
    "batches of 64 within 10 ms": "dynamic_batching { max_queue_delay_microseconds: 10000 }\n",
    "unbatched": "",
}
_ECHO = Path(workloads.__file__).parent / "models/echo.py"


def _name(task: Task, batching: str) -> str:
    return f"{task.name}_{batching.split()[0]}"


@contextlib.contextmanager
def start(name: str, tasks: Sequence[Task], folder: Path, core: int) -> Iterator[Settings]:
    for task in tasks:
        for batching, config in _BATCHING.items():
            model, config = _name(task, batching), task.signature + config
            if task.model:
                workloads.write_onnx(folder, model, name, task.model, config)
            else:
                write_model(
                    folder, model, f'backend: "python"\n{config}{workloads.ONE_INSTANCE}', {"1/model.py": _ECHO}
                )

    def run(pool: Sequence[traffic.Request], clients: Clients, requests: int, limit: float) -> float:
        with family.awake():
            return traffic.run(server, pool, clients, count=requests, limit=limit).load().rate

    def settings(task: Task) -> list[Setting]:
        sharing = min(8, task.connections // 2)
        http = ("binary HTTP", wire.binary_call) if task.raw else ("JSON", wire.json_call)
        ways = [(*http, Clients(task.connections)), ("gRPC", grpc_call, Clients(task.connections // sharing, sharing))]
        found = []
        for (label, encode, clients), batching in itertools.product(ways, _BATCHING):
            pool = traffic.pool(encode, ((_name(task, batching), *sample) for sample in task.samples))
            found.append(Setting(f"{label}, {batching}", functools.partial(run, pool, clients)))
        return found

    with servers.serve(name, folder, core, *(["--allow-metrics=false"] if name == servers.TRITON else [])) as server:
        family = Family(server.pid)
        try:
            family.check(core)
            family.suspend()
            yield {task.name: settings(task) for task in tasks}
        finally:
            family.run_all_but()
