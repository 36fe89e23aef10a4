"""What serving adds to a direct call of a model that takes just over 10 ms."""

import itertools
import math
import socket
import statistics
import struct
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import traffic, wire, workloads
from benchmarks.method import Options, alternate, pinned
from benchmarks.report import Figure, Table
from benchmarks.servers import DESPINA, serve
from benchmarks.workloads import ONE_INSTANCE, mlp, parameters
from despina.testing import write_model

SHORTEST_SECONDS = 0.010
TARGET_MS = 0.3
# Long enough for the server to finish with a request after answering it, which would otherwise slow the direct call.
PAUSE_SECONDS = 0.002
# Python's socket module has no name for Linux's SO_TIMESTAMPNS.
_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("ll")
CONFIG = f"{mlp.signature(max_batch_size=65536)}dynamic_batching {{}}\n"
_NOTE = (
    "`mlp` with just enough rows in one request for a direct call to take 10 ms, on one thread. Direct and served "
    "calls take turns on the server's core, and the result is the median of their differences. A served call goes over "
    "binary HTTP, and lasts from the client's `send` until the kernel has the answer's last byte, so the time that the "
    "client takes to wake up and to read is left out."
)

Direct = Callable[[Any], Any]


def _onnxruntime(repository: Path) -> Direct:
    workloads.write_onnx(repository, "mlp", DESPINA, mlp.model, CONFIG)
    session = workloads.session(mlp.model)
    return lambda x: session.run(["y"], {"x": x})[0]


def _pytorch(repository: Path) -> Direct:
    import torch

    torch.set_num_threads(1)
    modules: list[torch.nn.Module] = []
    for weight, bias in workloads.layers(workloads.MLP):
        linear = torch.nn.Linear(weight.shape[1], weight.shape[0])
        linear.load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.from_numpy(bias)})
        modules += [linear, torch.nn.ReLU()]
    config = f'backend: "pytorch"\n{CONFIG}{ONE_INSTANCE}{parameters({"INTRA_OP_THREAD_COUNT": 1})}'
    folder = write_model(repository, "mlp", config, {})
    # TorchScript is deprecated, yet it is what most Triton repositories hold.
    with warnings.catch_warnings(action="ignore"):
        module = torch.jit.script(torch.nn.Sequential(*modules[:-1]).eval())
        torch.jit.save(module, folder / "1/model.pt")

    def direct(x: Any) -> Any:
        with torch.inference_mode():
            return module(torch.from_numpy(x)).numpy()

    return direct


def _openvino(repository: Path) -> Direct:
    import openvino

    config = f'backend: "openvino"\n{CONFIG}{ONE_INSTANCE}{parameters({"INFERENCE_NUM_THREADS": 1})}'
    path = write_model(repository, "mlp", config, {}) / "1/model.xml"
    core = openvino.Core()
    openvino.save_model(core.read_model(mlp.model), path, compress_to_fp16=False)
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(path, "CPU", settings).create_infer_request()
    return lambda x: request.infer({"x": x}, share_inputs=True)[0]


ROWS = {"onnxruntime": _onnxruntime, "pytorch": _pytorch, "openvino": _openvino}


def run(options: Options) -> Table:
    return Table(_NOTE, [_measure(backend, options) for backend in options.rows])


class _StampingConnection(wire.Connection):
    """Notes when the kernel received the last bytes that were read."""

    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self._stamps: list[tuple[int, int, bytes]] = []

    def _more(self) -> bytes:
        data, self._stamps, _, _ = self.socket.recvmsg(65536, socket.CMSG_SPACE(_TIMESPEC.size))
        if not data:
            raise ConnectionError("the server closed the connection")
        return data

    def timed(self, message: bytes) -> tuple[wire.Reply, float]:
        started = time.time_ns()
        self.socket.sendall(message)
        reply = self.receive()
        ((_, _, stamp),) = self._stamps
        seconds, nanoseconds = _TIMESPEC.unpack(stamp)
        return reply, (seconds * 10**9 + nanoseconds - started) / 1e9


def _measure(backend: str, options: Options) -> Figure:
    repository = options.folder / backend
    with pinned(options.server_core):
        direct = ROWS[backend](repository)
        rows = _enough_rows(direct)
        arrays = np.random.default_rng(0).standard_normal((8, rows, *mlp.input_dims), np.float32)
        pool = traffic.pool(wire.binary_call, [("mlp", {"x": x}, {"y": direct(x)}) for x in arrays])
    requests, direct_inputs = itertools.cycle(pool), itertools.cycle(arrays)

    with serve(DESPINA, repository, options.server_core) as server, _StampingConnection(server.http) as connection:

        def call(served: bool) -> float:
            if served:
                request = next(requests)
                message = request.call.encode()
                time.sleep(PAUSE_SECONDS)
                reply, seconds = connection.timed(message)
                wire.check_answer(reply.tensors(), request.expected, DESPINA)
                return seconds
            x = next(direct_inputs)
            time.sleep(PAUSE_SECONDS)
            with pinned(options.server_core):
                return _seconds(lambda: direct(x))

        def measure(seconds: float) -> tuple[float, float, float]:
            pairs, before = math.ceil(seconds / SHORTEST_SECONDS / 2), server.inferences("mlp")
            served_ms, direct_ms = 1000 * np.array(list(alternate((True, False), call, pairs).values()))
            server.check_count(["mlp"], before + pairs * rows)
            return float(np.median(served_ms - direct_ms)), float(np.median(direct_ms)), float(np.median(served_ms))

        measure(options.warm_up)
        added, direct_ms, served_ms = zip(*(measure(options.seconds) for _ in range(options.rounds)), strict=True)
    details = {"Direct ms": statistics.median(direct_ms), "Served ms": statistics.median(served_ms), "Rows": rows}
    return Figure(f"Added by serving, {backend}", added, " ms", at_most=TARGET_MS, details=details)


def _enough_rows(direct: Direct) -> int:
    """The shortest call that the target covers is the hardest, whatever the machine."""
    rows = 16
    while True:
        x = mlp.inputs(rows)["x"]
        if min(_seconds(lambda: direct(x)) for _ in range(7)) >= SHORTEST_SECONDS:  # noqa: B023
            return rows
        rows += max(16, rows // 16)


def _seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started
