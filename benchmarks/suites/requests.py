"""Small requests in the forms and settings that users have, against the baseline and against the control."""

import contextlib
import dataclasses
import secrets
import select
import socket
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import nginx, stock_client, traffic, wire, workloads
from benchmarks.comparison import NOTE, Side, compare
from benchmarks.generator import Clients
from benchmarks.method import BenchmarkError, Options
from benchmarks.report import Figure, Table
from benchmarks.rpc import grpc_call, stream_call
from benchmarks.servers import DESPINA, TRITON, Server, contenders, serve
from benchmarks.suites.http import MANY, MANY_CALLS
from benchmarks.workloads import tiny

SHARE, PACED_SPEEDUP = 70, 2.5
BODY_DELAY = 0.00025
COPIES = [f"tiny{n}" for n in range(20)]
KEY = secrets.token_urlsafe()
_CREDENTIALS = {"Authorization": f"Bearer {KEY}"}
_UNSAMPLED = {"traceparent": traffic.UNSAMPLED}

Start = Callable[[Path, int], contextlib.AbstractContextManager[Server]]


@contextlib.contextmanager
def _with_keys(repository: Path, core: int) -> Iterator[Server]:
    keys = repository.with_name("keys.txt")
    keys.write_text(f"inference {KEY}\n")
    with serve(DESPINA, repository, core, f"--api-key-file={keys}") as server:
        yield dataclasses.replace(server, credentials=_CREDENTIALS)


@contextlib.contextmanager
def _with_tracing(repository: Path, core: int) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as collector:
        url = f"http://127.0.0.1:{collector.getsockname()[1]}/v1/traces"
        settings = ("mode=opentelemetry", "level=TIMESTAMPS", f"opentelemetry,url={url}")
        with serve(DESPINA, repository, core, *(f"--trace-config={setting}" for setting in settings)) as server:
            yield server
        if select.select([collector], [], [], 0)[0]:
            raise BenchmarkError(f"{DESPINA} traced a request that its caller had not sampled")


@dataclass(frozen=True)
class Row:
    label: str
    encode: traffic.Encode = wire.json_call
    workload: workloads.Workload = tiny
    models: tuple[str, ...] = ()
    headers: Mapping[str, str] = field(default_factory=dict)
    body_delay: float = 0
    start: Start | None = None
    """Starts a Despina with other flags than the control's."""
    proxied: bool = False
    paced: bool = False
    """The client or the proxy has much of the work, so the target is against the baseline and not the control."""


ROWS = {
    "tritonclient-json": Row("tritonclient's `id`, `parameters` and `outputs`, JSON", stock_client.json_call),
    "tritonclient-binary": Row("tritonclient's, binary HTTP", stock_client.binary_call),
    "tritonclient-grpc": Row("tritonclient's, gRPC", stock_client.grpc_call),
    "rows-json": Row("1 to 4 rows, JSON", workload=workloads.rows),
    "rows-grpc": Row("1 to 4 rows, gRPC", grpc_call, workloads.rows),
    "shapes-json": Row("1 to 32 columns, JSON", workload=workloads.shapes),
    "shapes-grpc": Row("1 to 32 columns, gRPC", grpc_call, workloads.shapes),
    "models-json": Row(f"{len(COPIES)} models at random, JSON", models=tuple(COPIES)),
    "models-grpc": Row(f"{len(COPIES)} models at random, gRPC", grpc_call, models=tuple(COPIES)),
    "bytes-json": Row("BYTES tensors, JSON", workload=workloads.words),
    "bytes-grpc": Row("BYTES tensors, gRPC", grpc_call, workloads.words),
    "keys-json": Row("Keys on, JSON", headers=_CREDENTIALS, start=_with_keys),
    "keys-grpc": Row("Keys on, gRPC", grpc_call, headers=_CREDENTIALS, start=_with_keys),
    "unsampled-json": Row("Tracing on, an unsampled `traceparent`, JSON", headers=_UNSAMPLED, start=_with_tracing),
    "unsampled-grpc": Row("Tracing on, unsampled, gRPC", grpc_call, headers=_UNSAMPLED, start=_with_tracing),
    "split": Row(f"The body {BODY_DELAY * 1000:g} ms after its head", body_delay=BODY_DELAY),
    "stream": Row("gRPC streams", stream_call),
    "reconnect": Row("A new connection for each request", headers={"Connection": "close"}, paced=True),
    "nginx": Row("nginx in front, on the load's core", proxied=True, paced=True),
}

_NOTE = (
    f"Small requests, no two alike, from {MANY} or as {MANY_CALLS}. {NOTE} It has the row's protocol, and default "
    "flags. The baseline gets the same requests, but never has keys or tracing to pay for."
)


def run(options: Options) -> Table:
    rows = [ROWS[name] for name in options.rows]
    with contextlib.ExitStack() as stack:
        servers = {}
        for name in contenders(options):
            for workload in {tiny, *(row.workload for row in rows)}:
                workload.write(options.folder / name, name)
            for model in {model for row in rows for model in row.models}:
                dataclasses.replace(tiny, name=model).write(options.folder / name, name)
            servers[name] = stack.enter_context(serve(name, options.folder / name, options.server_core))
        tiny.write(options.folder / "flagged", DESPINA)
        flagged = {
            start: stack.enter_context(start(options.folder / "flagged", options.server_core))
            for start in {row.start for row in rows if row.start}
        }
        figures = [
            _compare(row, flagged[row.start] if row.start else servers[DESPINA], servers, options) for row in rows
        ]
    return Table(_NOTE, figures)


def _compare(row: Row, despina: Server, defaults: Mapping[str, Server], options: Options) -> Figure:
    requests = traffic.with_headers(traffic.real(row.workload, row.encode, row.models), row.headers)
    if requests[0].call.protocol is wire.Protocol.HTTP:
        clients = Clients(MANY.connections, body_delay=row.body_delay)
        control = Side(defaults[DESPINA], traffic.repeated(tiny, wire.json_call), MANY)
    else:
        clients = MANY_CALLS
        control = Side(defaults[DESPINA], traffic.repeated(tiny, grpc_call), MANY_CALLS)
    with contextlib.ExitStack() as stack:

        def side(server: Server) -> Side:
            port = stack.enter_context(nginx.proxy(server.http)) if row.proxied else None
            return Side(server, requests, clients, port)

        return compare(
            row.label,
            options,
            side(despina),
            side(defaults[TRITON]) if options.baseline else None,
            control if options.control else None,
            speedup=PACED_SPEEDUP if row.paced else None,
            share=None if row.paced else SHARE,
        )
