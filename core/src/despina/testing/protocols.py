"""Sends requests with tritonclient, in the same way over either protocol."""

import contextlib
import functools
import queue
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import triton_to_np_dtype

from despina.base.datatypes import Array, datatype_of
from despina.testing.process import ServerProcess
from despina.testing.sample import on_wire

PROTOCOLS = ("http", "grpc")

# Long enough to build an engine on a busy machine; short enough that a lost request fails its test.
TIMEOUT = 300

Question = tuple[Mapping[str, Array], Sequence[str]]
"""A request's inputs, and the outputs that it asks for. An empty list means all."""


@contextlib.contextmanager
def http_client(server: ServerProcess, connections: int = 1) -> Iterator[Any]:
    with tritonclient.http.InferenceServerClient(
        server.http, concurrency=connections, network_timeout=TIMEOUT
    ) as client:
        yield client


def ask(server: ServerProcess, protocol: str, model: str, questions: Sequence[Question]) -> list[dict[str, Array]]:
    """Send all the requests before reading any response."""
    send, module = (_over_http, tritonclient.http) if protocol == "http" else (_over_grpc, tritonclient.grpc)
    calls = [
        {
            "model_name": model,
            "inputs": [_input(module, name, array) for name, array in on_wire(inputs).items()],
            "outputs": [module.InferRequestedOutput(name) for name in outputs] or None,
        }
        for inputs, outputs in questions
    ]
    return [on_wire({name: result.as_numpy(name) for name in names}) for result, names in send(server, calls)]


def _input(module: Any, name: str, array: Array) -> Any:
    datatype = datatype_of(array.dtype)
    tensor = module.InferInput(name, list(array.shape), datatype)
    tensor.set_data_from_numpy(array.view(triton_to_np_dtype(datatype)) if datatype == "BF16" else array)
    return tensor


def _over_http(server: ServerProcess, calls: list[dict[str, Any]]) -> list[tuple[Any, list[str]]]:
    with http_client(server, len(calls)) as client:
        pending = [client.async_infer(**call) for call in calls]
        results = [request.get_result() for request in pending]
    return [(result, [output["name"] for output in result.get_response()["outputs"]]) for result in results]


def _over_grpc(server: ServerProcess, calls: list[dict[str, Any]]) -> list[tuple[Any, list[str]]]:
    def deliver(slot: queue.SimpleQueue[Any], result: Any, error: Exception | None) -> None:
        slot.put(error or result)

    slots: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in calls]
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        for slot, call in zip(slots, calls, strict=True):
            client.async_infer(**call, callback=functools.partial(deliver, slot), client_timeout=TIMEOUT)
        results = [slot.get() for slot in slots]
    for result in results:
        if isinstance(result, Exception):
            raise result
    return [(result, [output.name for output in result.get_response().outputs]) for result in results]
