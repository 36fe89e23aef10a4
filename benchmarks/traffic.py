"""Requests as they reach a server from behind a proxy, no two alike, and runs of them that can be trusted."""

import dataclasses
import itertools
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks import generator, rpc, wire
from benchmarks.generator import Clients, Run
from benchmarks.servers import Server
from benchmarks.wire import Call, Protocol, Tensors
from benchmarks.workloads import Workload

Encode = Callable[[str, Tensors, str], Call]
"""Makes a call from a model's name, the inputs and a request id."""

SAMPLED, UNSAMPLED = "00-$t-01", "00-$t-00"
_CHECKED_ANSWERS = 128


class Request(NamedTuple):
    call: Call
    model: str
    rows: int
    expected: Tensors


def vary(encode: Callable[[str], Call], number: int) -> Call:
    """The `number`th call of a pool, which `encode` makes from a request id.

    The id only keeps a place, of a length that differs from call to call. It and the `$` marks of the headers get new
    values each time that the call is sent.
    """
    chance = random.Random(number)
    call = encode(chance.randbytes(20).hex()[: chance.randint(16, 40)])
    if call.protocol is Protocol.HTTP:
        headers = {"User-Agent": "python-httpx/0.28.1", "Accept": "*/*", **call.headers}
    else:
        headers = {**call.headers, "User-Agent": "grpc-go/1.76.0", "grpc-accept-encoding": "gzip"}
    if call.protocol is Protocol.GRPC:
        headers["grpc-timeout"] = "$d"
    headers |= {"x-forwarded-for": "$a", "x-forwarded-proto": "https", "x-request-id": "$u"}
    if chance.random() < 0.5:
        headers["traceparent"] = SAMPLED
    return dataclasses.replace(call, headers=headers)


def pool(encode: Encode, samples: Iterable[tuple[str, Tensors, Tensors]]) -> list[Request]:
    """A request for each sample, which is a model's name, its inputs and the right answer."""
    return [
        Request(vary(lambda id: encode(model, inputs, id), n), model, len(next(iter(inputs.values()))), expected)  # noqa: B023
        for n, (model, inputs, expected) in enumerate(samples)
    ]


def real(workload: Workload, encode: Encode = wire.json_call, models: Sequence[str] = ()) -> list[Request]:
    """The workload's samples, each sent to one of `models` at random, or else to the model of the workload's name."""
    chance = random.Random(0)
    return pool(encode, ((chance.choice(models or [workload.name]), *sample) for sample in workload.samples))


def repeated(workload: Workload, encode: Encode) -> list[Request]:
    """The control: one request, with no id and no header that it could do without."""
    inputs, expected = workload.samples[0]
    return [Request(encode(workload.name, inputs, ""), workload.name, 1, expected)]


def with_headers(requests: Sequence[Request], headers: Mapping[str, str]) -> list[Request]:
    return [
        request._replace(call=dataclasses.replace(request.call, headers={**request.call.headers, **headers}))
        for request in requests
    ]


def run(
    server: Server,
    requests: Sequence[Request],
    clients: Clients,
    seconds: float = math.inf,
    *,
    count: int = 2**62,
    schedule: Sequence[float] | None = None,
    may_shed: bool = False,
    port: int | None = None,
    limit: float | None = None,
    read: Callable[[bytes], Tensors] | None = None,
    tolerance: float = wire.TOLERANCE,
) -> Run:
    """`generator.send`, refused unless no request failed, the server counted the same, and the answers are right.

    `port` is that of a proxy in front of the server. `read` is for answers that are not in the V2 protocol.
    """
    calls, models = [request.call for request in requests], {request.model for request in requests}
    port = port or (server.http if calls[0].protocol is Protocol.HTTP else server.grpc)
    before = server.inferences(*models)
    result = generator.send(port, calls, clients, seconds=seconds, requests=count, schedule=schedule, limit=limit)
    result.check(may_shed)
    rows = np.array([request.rows for request in requests])[result.answered()["call"]]
    server.check_count(models, before + int(rows.sum()))
    for index, answer in spread(result.answers):
        outputs = read(answer) if read else _tensors(answer, calls[index].protocol)
        wire.check_answer(outputs, requests[index].expected, server.name, tolerance)
    return result


def spread(answers: Mapping[int, bytes]) -> Iterable[tuple[int, bytes]]:
    """As many answers as can be checked in a few milliseconds, from all over the pool."""
    return itertools.islice(answers.items(), 0, None, max(len(answers) // _CHECKED_ANSWERS, 1))


def _tensors(answer: bytes, protocol: Protocol) -> Tensors:
    return wire.Reply.of(answer).tensors() if protocol is Protocol.HTTP else rpc.tensors(answer, protocol)
