"""Inference through FastAPI: the generate routes, and the requests that the short cut leaves."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from despina.base import records
from despina.base.control import ModelConfig, ModelMetadata
from despina.base.errors import Cancelled, Code, Error, InvalidArgument
from despina.base.gateway import Gateway
from despina.frontends.endpoints import MODEL_PATHS
from despina.frontends.faults import decoding_fault
from despina.frontends.gate import HEAVY, AdmissionController, text_weight
from despina.frontends.http import inference
from despina.frontends.http.replies import STATUS_OF, error_body
from despina.frontends.http.routing import Routes, named_model
from despina.protocol import generate, json_infer
from despina.protocol.compression import decompress
from despina.protocol.json_envelope import InferenceRequest
from despina.protocol.plan import Buffer

T = TypeVar("T")

_BACKLOG = 16  # Unsent responses at which a model is asked to wait.


def add_routes(routes: Routes) -> None:
    gate = routes.gate

    @routes.route("POST", MODEL_PATHS, "inference", suffix="/infer", body=InferenceRequest)
    async def infer(request: Request) -> Response:
        """Run a model. With `Inference-Header-Content-Length: N`, binary tensors follow the first N bytes."""
        (model, version), head = named_model(request), request.state.head
        body = await _plain_body(routes, request)
        try:
            if head.header_size == 0 or not body:
                config = await routes.call(ModelConfig(model, version))
                asked, plan = json_infer.decode_raw(model, version, body, config)
            else:
                asked, plan = await _work(gate, len(body), json_infer.decode, model, version, body, head.header_size)
        except Exception as error:
            raise await decoding_fault(gate.gateway, model, version, error) from None
        with _Answers(gate.gateway, request, asked) as answers:
            response = await answers.next()
        if response.error is not None:
            raise response.error
        weight = HEAVY + inference.takes_long(response, plan, head.route.coding)
        lines, text, parts = await _work(gate, weight, inference.write, response, plan, head.route.coding)
        headers = dict(line.split(": ", 1) for line in lines.decode().splitlines())
        return Response(b"".join((text, *parts)), headers=headers)

    async def start_generating(request: Request) -> _Answers:
        model, version = named_model(request)
        inputs = (await routes.call(ModelMetadata(model, version)))["inputs"]
        body = await _plain_body(routes, request)
        try:
            asked = await _work(gate, len(body), generate.decode, model, version, bytes(body), inputs)
        except Exception as error:
            raise await decoding_fault(gate.gateway, model, version, error) from None
        return _Answers(gate.gateway, request, asked)

    @routes.route("POST", MODEL_PATHS, "inference", suffix="/generate", body=dict[str, Any])
    async def generate_one(request: Request) -> Response:
        """Run a model on a flat object, whose keys name its inputs or parameters. It must send one response."""
        with await start_generating(request) as answers:
            response = await answers.next()
            surplus = response if response.final or response.error else await answers.next()
        if (error := response.error or surplus.error) is not None:
            raise error
        if (surplus is not response and not surplus.empty) or (response.empty and answers.decoupled):
            sent = "none" if response.empty else "several; use generate_stream"
            raise InvalidArgument(f"generate expects model to produce exactly 1 response, but it sent {sent}")
        return Response(await _write(gate, response), media_type="application/json")

    @routes.route("POST", MODEL_PATHS, "inference", suffix="/generate_stream", body=dict[str, Any])
    async def generate_stream(request: Request) -> Response:
        """The same for any number of responses, as server-sent events."""
        answers = await start_generating(request)
        first = await answers.next()

        async def events() -> AsyncIterator[bytes]:
            response = first
            with answers:
                while True:
                    if response.error is not None:
                        yield b"data: %b\n\n" % error_body(response.error.message)
                    elif not (response.empty and answers.decoupled):
                        yield b"data: %b\n\n" % await _write(gate, response)
                    if response.final:
                        return
                    response = await answers.next()

        # What no model has seen is refused as any other request is.
        if first.error is not None and (not first.model or first.error.code is Code.UNAVAILABLE):
            answers.__exit__()
            raise first.error
        status = 200 if first.error is None else STATUS_OF[first.error.code]
        return StreamingResponse(
            events(), status, {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, "text/event-stream"
        )


class _Answers:
    """A request's responses. It is cancelled when the client hangs up, or when the `with` block is left early."""

    def __init__(self, gateway: Gateway, http: Request, request: records.Request) -> None:
        self._gateway = gateway
        self._request = request
        self._queue: asyncio.Queue[records.Response] = asyncio.Queue()
        self._open = True
        self.decoupled = False
        inference.prepare(request, http.state.head, http.state.received)
        request.announce = request.streaming
        gateway.submit(request, self._receive)
        self._watcher = asyncio.create_task(self._watch(http))

    async def _watch(self, http: Request) -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self._queue.put_nowait(records.Response(error=Cancelled("the client has hung up")))
        self.__exit__()

    def _receive(self, response: records.Response) -> None:
        if response is records.DECOUPLED:
            self.decoupled = True
        elif self._open:
            self._queue.put_nowait(response)
            if self._queue.qsize() >= _BACKLOG:
                self._gateway.pause(self._request, True)

    async def next(self) -> records.Response:
        if self._queue.empty():
            self._gateway.pause(self._request, False)
        return await self._queue.get()

    def __enter__(self) -> "_Answers":
        return self

    def __exit__(self, *exception: object) -> None:
        self._open = False
        self._watcher.cancel()
        self._gateway.pause(self._request, False)
        self._gateway.cancel(self._request)


async def _plain_body(routes: Routes, request: Request) -> Buffer:
    """The body, decompressed. That much counts against the server's budget until the request has been answered."""
    gate = routes.gate
    body: Buffer = request.state.body
    coding = request.state.head.route.text(b"content-encoding").lower()
    if coding in ("", "identity"):
        return body
    # Whatever its size, it may hold the most that is allowed.
    plain = await _work(gate, HEAVY + 1, decompress, body, coding, routes.max_body)
    if not request.state.hold(len(plain)):
        raise Error(gate.overloaded("http", "bytes"), Code.UNAVAILABLE)
    return plain


async def _write(gate: AdmissionController, response: records.Response) -> bytes:
    return await _work(gate, text_weight(response, numbers=True), generate.encode, response)


async def _work(gate: AdmissionController, weight: int, function: Callable[..., T], *arguments: Any) -> T:
    if weight > HEAVY:
        return await asyncio.get_running_loop().run_in_executor(gate.threads, function, *arguments)
    return function(*arguments)
