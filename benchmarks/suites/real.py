"""Real models, against the baseline and against the bare runtime on the same batches."""

import collections
import contextlib
import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import bare, minilm, resnet, traffic, wire, workloads
from benchmarks.comparison import BASELINE_NOTE
from benchmarks.generator import Clients
from benchmarks.method import Options, alternate, ratios
from benchmarks.report import Figure, Table
from benchmarks.rpc import grpc_call
from benchmarks.servers import DESPINA, TRITON, Server, contenders, serve
from benchmarks.workloads import Sample
from examples import weights

BARE = "Bare"
SPEEDUP, SHARE = 1, 95


class Row(NamedTuple):
    label: str
    file: Callable[[], Path]
    signature: str
    samples: Callable[[], list[Sample]]
    encode: traffic.Encode
    clients: Clients


ROWS = {
    "minilm": Row(
        "MiniLM-L6 on mixed texts, binary HTTP",
        weights.minilm_onnx,
        minilm.SIGNATURE,
        minilm.sentences,
        wire.binary_call,
        Clients(16),
    ),
    "resnet": Row(
        "ResNet-50 on photographs, gRPC",
        weights.resnet_onnx,
        resnet.SIGNATURE,
        resnet.pictures,
        grpc_call,
        Clients(4, depth=2),
    ),
}

_NOTE = (
    "Despina's rate as a multiple of the baseline's. Each config has `dynamic_batching {}` and no setting of Despina's "
    f"own. {BASELINE_NOTE} The bare runtime is ONNX Runtime on the same inputs, in batches of the sizes that Despina "
    "reports for its run."
)


def run(options: Options) -> Table:
    with contextlib.ExitStack() as stack:
        servers = {}
        for name in contenders(options):
            for model in options.rows:
                config = ROWS[model].signature + "dynamic_batching {}\n"
                workloads.write_onnx(options.folder / name, model, name, ROWS[model].file(), config)
            servers[name] = stack.enter_context(serve(name, options.folder / name, options.server_core))
        return Table(_NOTE, [_compare(model, servers, options) for model in options.rows])


def same_batches(samples: Sequence[Sample], sizes: Sequence[int]) -> list[list[Sample]]:
    """Deal `samples` into batches of these sizes, which add up to their number. Only equal shapes share a batch.

    A server reports the sizes of its batches, but not which requests were in them.
    """
    groups, batches = bare.by_shape(samples), []
    for size in sorted(sizes, reverse=True):
        while size:
            group = max(groups, key=len)
            batches.append(group[:size])
            del group[:size]
            size -= len(batches[-1])
    return batches


def _batch_counts(server: Server, model: str) -> collections.Counter[int]:
    entries = server.statistics(model)["batch_stats"]
    return collections.Counter({int(entry["batch_size"]): int(entry["compute_infer"]["count"]) for entry in entries})


def _compare(model: str, servers: Mapping[str, Server], options: Options) -> Figure:
    row = ROWS[model]
    samples, session = row.samples(), workloads.session(row.file())
    requests = traffic.pool(row.encode, ((model, *sample) for sample in samples))
    in_flight = row.clients.connections * row.clients.depth
    # Every run is of the same requests, so that the bare runtime can follow Despina or go before it.
    count = in_flight
    sizes: list[int] = []

    def measure(name: str) -> float:
        if name == BARE:
            sent = list(itertools.islice(itertools.cycle(samples), count))
            return bare.rate(session, [bare.join(batch) for batch in same_batches(sent, sizes)], options.server_core)
        before = _batch_counts(servers[name], model)
        result = traffic.run(servers[name], requests, row.clients, count=count)
        if name == DESPINA:
            sizes[:] = (_batch_counts(servers[name], model) - before).elements()
        return result.load().rate

    warm = {name: measure(name) for name in (*servers, BARE)}
    count = in_flight * math.ceil(warm[DESPINA] * options.seconds / in_flight)
    # Despina goes before the bare runtime in the first round, and is always next to both of the others.
    rates = alternate([*reversed(list(servers)), BARE], measure, options.rounds)

    share = Figure("Of the bare runtime", [100 * ratio for ratio in ratios(rates[DESPINA], rates[BARE])], "%", SHARE)
    details = {f"{name} req/s": statistics.median(rates[name]) for name in (*servers, BARE)}
    details["Mean batch"] = statistics.mean(sizes)
    label = f"{row.label}, {row.clients}"
    if options.baseline:
        return Figure(label, ratios(rates[DESPINA], rates[TRITON]), "x", SPEEDUP, details=details, also=share)
    return Figure(label, rates[DESPINA], " req/s", details=details, also=share)
