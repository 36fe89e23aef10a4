"""What the default hosting costs against `--hosting=thread`, in throughput and in memory."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks import traffic, wire, workloads
from benchmarks.generator import Clients
from benchmarks.method import BenchmarkError, Load, Options, alternate, ratios, speedups
from benchmarks.report import Figure, Table
from benchmarks.servers import DESPINA, Server, serve

ROWS = ("throughput-1", "throughput-64", "memory-safe", "memory-isolated")

MODELS = 1000
_IN_THREADS = "--hosting=thread"
_NOTE = (
    "Each figure is the default hosting over `--hosting=thread`, with the server and its workers on one core. "
    "`wide` is a dense network whose weights are too large for the server's own process. "
    f"Memory is the proportional set size of all processes, with {MODELS:,} models that have each answered once: "
    "copies of `tiny`, which is safe in the server, or of `tiny` with an operator that sends it to a worker."
)


def run(options: Options) -> Table:
    figures = []
    for row in options.rows:
        kind, _, which = row.partition("-")
        folder = options.folder / row
        figure = _throughput(int(which), folder, options) if kind == "throughput" else _memory(which, folder, options)
        figures.append(figure)
    return Table(_NOTE, figures)


def _throughput(clients: int, folder: Path, options: Options) -> Figure:
    wide = workloads.dense("wide", (64, 2560, 2560, 2560, 2560, 2560, 8))
    wide.write(folder, DESPINA)
    requests = traffic.real(wide)

    def measure(server: Server, seconds: float = options.seconds) -> Load:
        return traffic.run(server, requests, Clients(clients), seconds).load()

    with (
        serve(DESPINA, folder, options.server_core) as isolated,
        serve(DESPINA, folder, options.server_core, _IN_THREADS) as in_threads,
    ):
        if len(isolated.processes()) < 2:
            raise BenchmarkError("`wide` was not given a worker")
        for server in (isolated, in_threads):
            measure(server, options.warm_up)
        loads = alternate((isolated, in_threads), measure, options.rounds)
        counts = in_threads.statistics("wide")
    batches = [each["compute_infer"] for each in counts["batch_stats"]]
    details = {
        "Default": f"{Load.median(loads[isolated]).rate:,.0f} req/s",
        "In threads": f"{Load.median(loads[in_threads]).rate:,.0f} req/s",
        "A batch": f"{sum(each['ns'] for each in batches) / sum(each['count'] for each in batches) / 1e6:.1f} ms",
    }
    name = f"Throughput of `wide`, {Clients(clients)}"
    return Figure(name, speedups(loads[isolated], loads[in_threads]), "x", at_least=0.95, details=details)


def _memory(which: str, folder: Path, options: Options) -> Figure:
    tiny = workloads.tiny
    model = tiny.model if which == "safe" else _with_tile(tiny.model)
    copies = [workloads.Onnx(f"m{number}", tiny.input_dims, tiny.output_dims, model) for number in range(MODELS)]
    for copy in copies:
        copy.write(folder, DESPINA)
    inputs = tiny.inputs()

    def megabytes(flags: tuple[str, ...]) -> float:
        with serve(DESPINA, folder, options.server_core, *flags) as server:
            for copy in copies:
                answer = server.post(wire.json_call(copy.name, inputs, ""))
                wire.check_answer(answer.tensors(), tiny.answer(inputs), DESPINA)
            return sum(process.memory_full_info().pss for process in server.processes()) / 1e6

    # Memory hardly varies between rounds, and each takes a thousand loads.
    default, in_threads = alternate(((), (_IN_THREADS,)), megabytes, 1).values()
    details = {"Default": f"{default[0]:,.0f} MB", "In threads": f"{in_threads[0]:,.0f} MB"}
    return Figure(
        f"Memory of {MODELS:,} {which} models", ratios(default, in_threads), "x", at_most=1.3, details=details
    )


def _with_tile(content: bytes) -> bytes:
    """The same function, with a node that the backend does not know to be safe."""
    model = onnx.load_from_string(content)
    model.graph.node[-1].output[0] = "untiled"
    model.graph.initializer.append(numpy_helper.from_array(np.ones(2, np.int64), "once"))
    model.graph.node.append(helper.make_node("Tile", ["untiled", "once"], ["y"]))
    return model.SerializeToString()
