"""Requests a second on one core, against the baseline."""

import contextlib
from typing import NamedTuple

from benchmarks import traffic, wire, workloads
from benchmarks.comparison import NOTE, Side, compare
from benchmarks.generator import Clients
from benchmarks.method import Options
from benchmarks.report import Figure, Table
from benchmarks.rpc import grpc_call
from benchmarks.servers import DESPINA, TRITON, Server, contenders, serve

ENCODINGS: dict[str, traffic.Encode] = {"JSON": wire.json_call, "binary HTTP": wire.binary_call, "gRPC": grpc_call}
MANY, MANY_CALLS = Clients(64), Clients(8, depth=8)


class Row(NamedTuple):
    workload: workloads.Workload
    encoding: str
    clients: Clients
    speedup: float | None = None
    share: float | None = None
    repeated: bool = False


ROWS = {
    "control-64": Row(workloads.tiny, "JSON", MANY, repeated=True),
    "control-grpc-64": Row(workloads.tiny, "gRPC", MANY_CALLS, repeated=True),
    "tiny-64": Row(workloads.tiny, "JSON", MANY, 4, share=85),
    "tiny-1": Row(workloads.tiny, "JSON", Clients(1), 1.7),
    "tiny-grpc-64": Row(workloads.tiny, "gRPC", MANY_CALLS, 4, share=85),
    "tiny-grpc-1": Row(workloads.tiny, "gRPC", Clients(1), 1.7),
    "mlp-64": Row(workloads.mlp, "JSON", MANY, 2),
    "mlp-grpc-64": Row(workloads.mlp, "gRPC", MANY_CALLS, 2),
    "image-binary-8": Row(workloads.image, "binary HTTP", Clients(8), 2),
    "image-grpc-8": Row(workloads.image, "gRPC", Clients(8), 1.8),
    "image-grpc-4x2": Row(workloads.image, "gRPC", Clients(4, depth=2), 1.8),
    "image-grpc-1x8": Row(workloads.image, "gRPC", Clients(1, depth=8), 1.8),
    "image-8": Row(workloads.image, "JSON", Clients(8), 2),
    "echo-64": Row(workloads.echo, "JSON", MANY, 1.5),
    "echo-1": Row(workloads.echo, "JSON", Clients(1), 1),
    "ensemble-64": Row(workloads.ensemble, "JSON", MANY, 1.5),
}


def run(options: Options) -> Table:
    rows = [ROWS[name] for name in options.rows]
    with contextlib.ExitStack() as stack:
        servers = {}
        for name in contenders(options):
            for workload in {row.workload for row in rows}:
                workload.write(options.folder / name, name)
            servers[name] = stack.enter_context(serve(name, options.folder / name, options.server_core))
        return Table(NOTE, [_compare(row, servers[DESPINA], servers.get(TRITON), options) for row in rows])


def _compare(row: Row, despina: Server, triton: Server | None, options: Options) -> Figure:
    encode = ENCODINGS[row.encoding]
    label = f"`{row.workload.name}`, {row.encoding}, {row.clients}"
    if row.repeated:
        requests = traffic.repeated(row.workload, encode)
        label += ", one request repeated"
    else:
        requests = traffic.real(row.workload, encode)
    control = None
    if row.share and options.control:
        control = Side(despina, traffic.repeated(row.workload, encode), row.clients)
    baseline = Side(triton, requests, row.clients) if triton else None
    ours = Side(despina, requests, row.clients)
    return compare(label, options, ours, baseline, control, speedup=row.speedup, share=row.share)
