"""The GPU benchmark's models in a repository, and the ways in which each is kept busy."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import traffic, wire
from benchmarks.generator import Clients
from benchmarks.gpu_runtimes import MAX_ROWS, Direct, Subject
from benchmarks.method import BenchmarkError
from benchmarks.servers import Server
from despina.testing import write_model

# (rows in a batch, instances)
SETTINGS = tuple(itertools.product((1, MAX_ROWS), (1, 2)))
ENSEMBLE = "ensemble"
# GPUs multiply FP32 matrices with a 10-bit mantissa, in an order that differs between kernels.
TOLERANCE = 0.02

Rate = Callable[[float], float]
"""Works for so many seconds, and returns the rows a second."""


def model_name(rows: int, instances: int) -> str:
    return f"rows{rows}_instances{instances}"


def write_repository(repository: Path, backend: str, subject: Subject, gpu: bool) -> None:
    def config(rows: int, instances: int) -> str:
        place = "kind: KIND_GPU gpus: 0" if gpu else "kind: KIND_CPU"
        # TensorRT models batch unless max_batch_size forbids it.
        text = f'backend: "{backend}"\nmax_batch_size: {rows}\ninstance_group {{ {place} count: {instances} }}\n'
        return text + "dynamic_batching {}\n" if rows > 1 else text

    for setting in SETTINGS:
        write_model(repository, model_name(*setting), config(*setting) + subject.config, subject.files)
    steps = ""
    for number, step in enumerate(subject.steps):
        write_model(repository, f"step{number}", config(MAX_ROWS, 1) + step.config, step.files)
        source = f"after{number - 1}" if number else "x"
        target = "y" if step is subject.steps[-1] else f"after{number}"
        steps += f'step {{ model_name: "step{number}" model_version: -1 '
        steps += f'input_map {{ key: "x" value: "{source}" }} output_map {{ key: "y" value: "{target}" }} }}\n'
    if steps:
        text = f'platform: "ensemble"\nmax_batch_size: {MAX_ROWS}\n{subject.config}ensemble_scheduling {{\n{steps}}}'
        write_model(repository, ENSEMBLE, text, {})


def bare(directs: Sequence[Direct], batch: NDArray[Any]) -> Rate:
    def one_thread(direct: Direct, seconds: float) -> float:
        calls, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            direct(batch)
            calls += 1
        return calls * len(batch) / elapsed

    def rate(seconds: float) -> float:
        with ThreadPoolExecutor(len(directs)) as threads:
            return sum(threads.map(one_thread, directs, itertools.repeat(seconds)))

    return rate


class Traffic:
    """Requests of one row each. Every measurement checks their answers against the bare runtime's."""

    def __init__(self, server: Server, subject: Subject, direct: Direct) -> None:
        self._server, self._input = server, subject.input
        self._rows = subject.rows[:, None]
        # Only a served answer knows the output's name and shape.
        first = server.post(wire.binary_call(model_name(1, 1), {self._input: self._rows[0]}))
        ((self._output, shaped),) = first.tensors().items()
        self._answers = np.array([np.reshape(direct(row), shaped.shape) for row in self._rows], np.float32)
        if np.allclose(self._answers, self._answers[0], TOLERANCE, TOLERANCE):
            raise BenchmarkError("every row has the same answer, so a wrong one could not be noticed")
        self.busy: dict[Rate, float] = {}
        """The share of its time for which the load generator worked, in the last measurement of each."""

    def over_http(self, model: str, rows: int, instances: int) -> Rate:
        pairs = zip(self._rows, self._answers, strict=True)
        requests = traffic.pool(wire.binary_call, [(model, {self._input: x}, {self._output: y}) for x, y in pairs])
        return self._rate(requests, rows * instances, None)

    @contextlib.contextmanager
    def in_cuda_memory(self, model: str, rows: int, instances: int) -> Iterator[Rate]:
        """Each row and each answer has its place in one of two regions on the GPU."""
        from tritonclient.utils import cuda_shared_memory as memory

        def place(region: str, array: NDArray[Any], number: int) -> dict[str, Any]:
            size = array[0].nbytes
            where = {"region": region, "offset": number * size, "byte_size": size}
            return {f"shared_memory_{key}": value for key, value in where.items()}

        requests, regions = [], {}
        for number, row in enumerate(self._rows):
            x = {**wire.describe(self._input, row), "parameters": place("rows", self._rows, number)}
            y = {"name": self._output, "parameters": place("answers", self._answers, number)}
            post = functools.partial(wire.json_post, f"/v2/models/{model}/infer", {"inputs": [x], "outputs": [y]})
            requests.append(traffic.Request(traffic.vary(post, number), model, 1, {}))
        for name, array in {"rows": self._rows, "answers": self._answers}.items():
            regions[name] = region = memory.create_shared_memory_region(name, array.nbytes, 0)
            handle = {"b64": memory.get_raw_handle(region).decode()}
            registration = {"raw_handle": handle, "device_id": 0, "byte_size": array.nbytes}
            self._server.post(wire.json_post(f"/v2/cudasharedmemory/region/{name}/register", registration))
        memory.set_shared_memory_region(regions["rows"], [self._rows])
        by_reference = self._rate(requests, rows * instances, lambda answer: {})

        def rate(seconds: float) -> float:
            memory.set_shared_memory_region(regions["answers"], [np.zeros_like(self._answers)])
            measured = by_reference(seconds)
            found = memory.get_contents_as_numpy(regions["answers"], np.float32, self._answers.shape)
            wire.check_answer({"answers": found}, {"answers": self._answers}, self._server.name, TOLERANCE)
            self.busy[rate] = self.busy[by_reference]
            return measured

        yield rate
        self._server.post(wire.json_post("/v2/cudasharedmemory/unregister", {}))
        for region in regions.values():
            memory.destroy_shared_memory_region(region)

    def _rate(
        self, requests: Sequence[traffic.Request], running: int, read: Callable[[bytes], wire.Tensors] | None
    ) -> Rate:
        def rate(seconds: float) -> float:
            # Enough for a full batch to wait while another runs.
            clients = Clients(max(4, 2 * running))
            run = traffic.run(self._server, requests, clients, seconds, read=read, tolerance=TOLERANCE)
            self.busy[rate] = run.busy
            return run.load().rate

        return rate
