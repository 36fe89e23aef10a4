"""MiniLM on sentences of mixed length: padded batches against Triton's rule of equal shapes."""

import contextlib
from collections.abc import Mapping

from benchmarks import minilm, traffic, wire, workloads
from benchmarks.generator import Clients
from benchmarks.method import Load, Options, alternate, speedups
from benchmarks.minilm import INPUTS, OUTPUT, QUERY_WORDS, TEXTS
from benchmarks.report import Details, Figure, Table
from benchmarks.servers import DESPINA, TRITON, Server, serve
from benchmarks.workloads import parameters
from examples import weights

ROWS = {"sentences": minilm.sentences, "queries": minilm.queries}
CLIENTS = 64

CONFIG = minilm.SIGNATURE + "dynamic_batching {}\n"
PADDED = parameters({"despina.pad": ",".join(f"{name}=0" for name in INPUTS), "despina.trim": f"{OUTPUT}=input_ids"})
CONTENDERS = {"padded": (DESPINA, CONFIG + PADDED), "equal": (DESPINA, CONFIG), "baseline": (TRITON, CONFIG)}


def run(options: Options) -> Table:
    with contextlib.ExitStack() as stack:
        servers = {}
        for name, (server, config) in CONTENDERS.items():
            workloads.write_onnx(options.folder / name, "minilm", server, weights.minilm_onnx(), config)
            servers[name] = stack.enter_context(serve(server, options.folder / name, options.server_core))
        figures = [figure for row in options.rows for figure in _compare(row, servers, options)]
    return Table(
        f"{CLIENTS} clients each send MiniLM-L6 one text at a time. `sentences` are {TEXTS} from Python's language "
        f"reference, and `queries` their first {QUERY_WORDS[0]} to {QUERY_WORDS[1]} words. Answers are compared "
        "with ONNX Runtime's for each text alone. The last columns describe what a row compares against.",
        figures,
    )


def _compare(row: str, servers: Mapping[str, Server], options: Options) -> list[Figure]:
    samples = ROWS[row]()
    requests = traffic.pool(wire.binary_call, (("minilm", *sample) for sample in samples))
    batch_sizes = {}

    def measure(name: str, seconds: float = options.seconds) -> Load:
        before = servers[name].statistics("minilm")["execution_count"]
        result = traffic.run(servers[name], requests, Clients(CLIENTS), seconds)
        batch_sizes[name] = len(result.timings) / (servers[name].statistics("minilm")["execution_count"] - before)
        return result.load()

    for name in servers:
        measure(name, options.warm_up)
    loads = alternate(servers, measure, options.rounds)

    def details(name: str) -> Details:
        load = Load.median(loads[name])
        return {"Texts/s": load.rate, "p50 ms": load.p50_ms, "p99 ms": load.p99_ms, "Mean batch": batch_sizes[name]}

    def against(label: str, name: str) -> Figure:
        return Figure(f"`{row}` against {label}", speedups(loads["padded"], loads[name]), "x", 1.5, None, details(name))

    label = f"`{row}`, padded: {minilm.lengths(samples)}"
    return [
        Figure(label, [load.rate for load in loads["padded"]], "/s", details=details("padded")),
        against("Despina with equal shapes", "equal"),
        against("the baseline, with equal shapes", "baseline"),
    ]
