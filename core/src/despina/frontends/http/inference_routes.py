"""The route `infer` in both of its forms, and the way for an ordinary route to run a model."""

import asyncio

from fastapi import Request, Response

from despina.base import records
from despina.base.control import ModelConfig
from despina.base.errors import Cancelled, Unavailable
from despina.base.gateway import Gateway
from despina.base.tensors import copy_bytes
from despina.frontends.endpoints import MODEL_PATHS
from despina.frontends.http import inference
from despina.frontends.http.connection import Connection
from despina.frontends.http.head import Route
from despina.frontends.http.routing import Routes, named_model
from despina.frontends.inference import decoding_fault, text_weight
from despina.frontends.net.answers import answer_size
from despina.protocol import json_infer
from despina.protocol.json_envelope import InferenceRequest
from despina.protocol.limits import HEAVY
from despina.protocol.plan import ResponsePlan

_BACKLOG = 16  # Unsent responses at which a model is asked to wait. Each 64 KiB of one counts as another.


def add_routes(routes: Routes) -> None:
    gateway = routes.admission.gateway
    routes.direct("POST", MODEL_PATHS, "inference", inference.choose_action, suffix="/infer")

    @routes.route("POST", MODEL_PATHS, "inference", suffix="/infer", body=InferenceRequest)
    async def infer(request: Request) -> Response:
        """Run a model. With `Inference-Header-Content-Length: N`, binary tensors follow the first N bytes."""
        (model, version), head = named_model(request), request.state.head
        body = await routes.plain_body(request)
        try:
            if head.header_size == 0 or not body:
                config = await routes.call(ModelConfig(model, version))
                asked, plan = await routes.decode(
                    request, len(body), json_infer.decode_raw, model, version, body, config
                )
            else:
                asked, plan = await routes.decode(
                    request, len(body), json_infer.decode, model, version, body, head.header_size
                )
        except Exception as error:
            raise await decoding_fault(gateway, model, version, error) from None
        with ModelResponses(gateway, request, asked) as answers:
            response = await answers.next()
        if response.error is not None:
            raise response.error
        weight = 0
        if inference.takes_long(response, plan, head.route.coding):
            weight = HEAVY + 1 + text_weight(response, numbers=True)
        lines, content = await routes.compute(weight, _write_whole, response, plan, head.route, model=response.model)
        headers = dict(line.split(": ", 1) for line in lines.decode().splitlines())
        return Response(content, headers=headers)


def _write_whole(response: records.Response, plan: ResponsePlan, route: Route) -> tuple[bytes, bytes]:
    lines, text, parts = inference.write(response, plan, route)
    return lines, b"".join((text, *map(copy_bytes, parts)))


class ModelResponses:
    """Submits a request with what `http`'s headers add to it, and yields its responses by `next`.

    The request is cancelled when the client hangs up, or when the `with` block is left early.
    """

    def __init__(self, gateway: Gateway, http: Request, request: records.Request) -> None:
        self._gateway = gateway
        self._request = request
        self._queue: asyncio.Queue[records.Response] = asyncio.Queue()
        self._open = True
        self.decoupled = False
        """Whether the model may send any number of responses. It is known after the first `next`."""
        inference.prepare(request, http.state.head, http.state.received)
        request.announce = request.streaming
        self._connection: Connection = http.state.connection
        self._size, self._backlog = len(http.state.body), 0
        if overload := self._connection.admission.expect("http", self._connection, request, as_text=True):
            raise Unavailable(overload)
        gateway.submit(request, self._receive)
        http.state.take_body()
        self._watcher = asyncio.create_task(self._watch(http))

    async def _watch(self, http: Request) -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self._queue.put_nowait(records.Response(error=Cancelled("the client has hung up")))
        self.close()

    def _receive(self, response: records.Response) -> None:
        if response is records.DECOUPLED:
            self.decoupled = True
        elif self._open:
            self._queue.put_nowait(response)
            if response.final and response.error is None and not self.decoupled:
                self._connection.admission.answered(
                    self._connection, self._request.model, response, self._size, as_text=True
                )
            self._backlog += 1 + (answer_size(response) >> 16)
            if self._backlog >= _BACKLOG:
                self._gateway.pause(self._request, True)

    async def next(self) -> records.Response:
        if self._queue.empty():
            self._backlog = 0
            self._gateway.pause(self._request, False)
        return await self._queue.get()

    def __enter__(self) -> "ModelResponses":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._open = False
        self._watcher.cancel()
        self._gateway.pause(self._request, False)
        self._gateway.cancel(self._request)
