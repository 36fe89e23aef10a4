"""The direct route for inference: from a body to the engine and back, by callbacks alone."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from despina.base.errors import Unavailable, explained
from despina.base.offload import offload
from despina.base.records import Request, Response
from despina.base.tensors import packing_work
from despina.frontends.http.connection import Connection
from despina.frontends.http.head import Head, Route
from despina.frontends.http.port import Action
from despina.frontends.http.replies import JSON, Refusal
from despina.frontends.inference import add_parameters, decoding_fault, text_weight
from despina.frontends.net.answers import SMALL_ANSWER
from despina.frontends.pace import Decoded, Pace
from despina.protocol.compression import WORTHWHILE, choose_coding, compress
from despina.protocol.json_infer import decode, encode, is_heavy
from despina.protocol.limits import HEAVY, LIGHT
from despina.protocol.plan import Buffer, ResponsePlan

Reply = tuple[bytes, bytes, Sequence[Buffer]]
"""Header lines, the body's first part, and the others."""

_COMPRESSED_AT_ONCE = 32 << 10
_TINY = 4 << 10  # A body of up to this many bytes is simply decoded.
_pace = Pace("http")
_FEW = HEAVY // 32  # Elements that cannot make a heavy text.


def choose_action(route: Route, path: dict[str, str]) -> Action | None:
    route.model, route.version, route.takes_tensors = path["model"], path.get("version", ""), True
    route.coding = choose_coding(route.text(b"accept-encoding"))
    # A compressed request needs a thread.
    return infer if route.text(b"content-encoding").lower() in ("", "identity") else None


def infer(connection: Connection, head: Head, body: Buffer) -> None:
    """A route's action."""
    route = head.route
    if not body or head.header_size == 0:
        # A raw request needs the model's config.
        route.application(connection, head, body)
        return
    size = len(body)
    try:
        decoded: Decoded | None = None
        if size <= _TINY:
            decoded = decode(route.model, route.version, body, head.header_size)
        elif size <= LIGHT or not is_heavy(body, head.header_size):
            admission = connection.admission
            decoded = _pace.decode(admission, connection, decode, route.model, route.version, body, head.header_size)
    except Exception as error:
        connection.port.tasks.spawn(_undecodable(connection, head, error))
        return
    if decoded is None:
        _in_thread(connection, size, _decoded, decode, route.model, route.version, body, head.header_size)
    else:
        _submit(connection, head, decoded[0], decoded[1])


def prepare(request: Request, head: Head, received: int) -> None:
    """Give a request what its headers say. `received` is its connection's `started`."""
    request.wire = "HTTP"
    request.received = received
    if head.trace:
        request.trace = head.trace
    if head.route.forwards is not None and (forwarded := head.route.forwards(head.fields.written)):
        add_parameters(request, forwarded)


def _submit(connection: Connection, head: Head, request: Request, plan: ResponsePlan) -> None:
    coding, admission = head.route.coding, connection.admission
    routine = request.model in admission.routine and request.shared_memory is None

    def answer(response: Response) -> None:
        if response.error is not None:
            connection.refuse(Refusal.of(response.error))
        elif takes_long(response, plan, coding):
            admission.answered(connection, head.route.model, response, head.length, as_text=_is_text(plan))
            _in_thread(connection, text_weight(response, numbers=True), _encoded, write, response, plan, head.route)
        else:
            try:
                headers, text, parts = write(response, plan, head.route)
            except Exception as error:
                connection.refuse(Refusal.of(explained(error)))
            else:
                if not routine or len(text) > SMALL_ANSWER or (parts and sum(map(len, parts)) > SMALL_ANSWER):
                    admission.answered(connection, head.route.model, response, head.length, as_text=_is_text(plan))
                connection.reply(200, headers, text, parts)

    connection.request = request
    try:
        prepare(request, head, connection.started)
        if not routine and (overload := admission.expect("http", connection, request, as_text=_is_text(plan))):
            raise Unavailable(overload)
        admission.gateway.submit(request, answer)
    except Exception as error:
        connection.refuse(Refusal.of(explained(error)))


def _is_text(plan: ResponsePlan) -> bool:
    return not (plan.all_binary or plan.placed or any(plan.binary.values()))


def takes_long(response: Response, plan: ResponsePlan, coding: str) -> bool:
    size = 0
    for tensor in response.outputs.values():
        size += tensor.size
        if tensor.dtype.hasobject and packing_work(tensor):
            return True
    if not coding:
        return size > _FEW and text_weight(response, numbers=_writes_numbers(response, plan)) > HEAVY
    texts = (tensor for tensor in response.outputs.values() if tensor.dtype.hasobject)
    return size * 16 > _COMPRESSED_AT_ONCE or sum(sum(map(len, tensor.flat)) for tensor in texts) > _COMPRESSED_AT_ONCE


def _writes_numbers(response: Response, plan: ResponsePlan) -> bool:
    return not all(plan.binary.get(name, plan.all_binary) or name in plan.placed for name in response.outputs)


def write(response: Response, plan: ResponsePlan, route: Route) -> Reply:
    text, parts = encode(response, plan)
    headers = route.binary_headers % len(text) if parts else JSON
    if (coding := route.coding) and len(text) + sum(map(len, parts)) >= WORTHWHILE:
        return b"%bContent-Encoding: %b\r\n" % (headers, coding.encode()), compress((text, *parts), coding), ()
    return headers, text, parts


def _in_thread(
    connection: Connection, size: int, then: Callable[[Connection, asyncio.Future[Any]], None], *work: Any
) -> None:
    charge = connection.admission.charge("http", connection)
    job = offload(size, *work, charge=charge, owner=connection.claim().model)
    job.add_done_callback(lambda done: then(connection, done))


def _decoded(connection: Connection, done: asyncio.Future[tuple[Request, ResponsePlan]]) -> None:
    assert connection.head is not None
    if (error := done.exception()) is not None:
        connection.port.tasks.spawn(_undecodable(connection, connection.head, error))
    elif connection.transport.is_closing():
        connection.finished(400)
    else:
        _submit(connection, connection.head, *done.result())


def _encoded(connection: Connection, done: asyncio.Future[Reply]) -> None:
    if (error := done.exception()) is None:
        connection.reply(200, *done.result())
    else:
        connection.refuse(Refusal.of(explained(error)))


async def _undecodable(connection: Connection, head: Head, error: BaseException) -> None:
    route = head.route
    connection.refuse(Refusal.of(await decoding_fault(connection.admission.gateway, route.model, route.version, error)))
