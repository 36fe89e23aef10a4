"""What Despina's own connection handling gains over the libraries that it could have used."""

import json
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks import traffic, wire
from benchmarks.generator import Clients, Run
from benchmarks.method import Load, Options, alternate, speedups
from benchmarks.report import Figure, Table
from benchmarks.rpc import grpc_call
from benchmarks.servers import DESPINA, serve
from benchmarks.workloads import tiny

CLIENTS = Clients(64)
CALLS = Clients(8, depth=8)


def run(options: Options) -> Table:
    tiny.write(options.folder, DESPINA)
    infer, generate, calls = (traffic.real(tiny, encode) for encode in (wire.json_call, _generate_call, grpc_call))
    seconds = options.seconds / 2
    with (
        serve(DESPINA, options.folder, options.server_core) as ours,
        serve(DESPINA, options.folder, options.server_core, "--grpc-transport=grpcio") as grpcio,
    ):
        pairs = {
            "`infer`, against `generate`, a FastAPI route": (
                lambda: traffic.run(ours, infer, CLIENTS, seconds),
                lambda: traffic.run(ours, generate, CLIENTS, seconds, read=_generated),
            ),
            "The direct gRPC transport, against grpcio": (
                lambda: traffic.run(ours, calls, CALLS, seconds),
                lambda: traffic.run(grpcio, calls, CALLS, seconds),
            ),
        }
        return Table("`tiny`, 64 at a time.", [_compare(label, pair, options) for label, pair in pairs.items()])


def _generate_call(model: str, inputs: wire.Tensors, id: str) -> wire.Call:
    """That route takes no request id."""
    return wire.json_post(f"/v2/models/{model}/generate", {"x": inputs["x"].ravel().tolist()})


def _generated(answer: bytes) -> wire.Tensors:
    return {"y": np.reshape(json.loads(wire.Reply.of(answer).body)["y"], (1, -1))}


def _compare(label: str, pair: Sequence[Callable[[], Run]], options: Options) -> Figure:
    for warm_up in pair:
        warm_up()
    faster, slower = alternate(pair, lambda send: send().load(), options.rounds).values()
    return Figure(label, speedups(faster, slower), "x", details={"The slower, req/s": Load.median(slower).rate})
