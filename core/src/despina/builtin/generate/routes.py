"""The routes `generate` and `generate_stream`."""

from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from despina.builtin.generate import bodies, orca
from despina.plugins.endpoints import MODEL_PATHS
from despina.plugins.errors import Code, InvalidArgument
from despina.plugins.gateway import ModelMetadata
from despina.plugins.gateway import Response as ModelResponse
from despina.plugins.http import STATUS_OF, error_body
from despina.plugins.routes import ModelResponses, Routes, decoding_fault, named_model, text_weight


def add_routes(routes: Routes) -> None:
    gateway = routes.admission.gateway

    async def encode(response: ModelResponse) -> bytes:
        return await routes.compute(text_weight(response, numbers=True), bodies.encode, response, model=response.model)

    async def load_report(request: Request) -> dict[str, str]:
        format = request.headers.get(orca.FORMAT_HEADER, "").lower()
        if format in orca.FORMATS and (load := await routes.call(orca.KvCacheLoad(named_model(request)[0]))):
            return {orca.REPORT_HEADER: orca.report(format, *load)}
        return {}

    async def start_generating(request: Request) -> ModelResponses:
        model, version = named_model(request)
        inputs = (await routes.call(ModelMetadata(model, version)))["inputs"]
        body = await routes.plain_body(request)
        try:
            asked = await routes.decode(request, len(body), bodies.decode, model, version, body, inputs)
        except Exception as error:
            raise await decoding_fault(gateway, model, version, error) from None
        return ModelResponses(gateway, request, asked)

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
        return Response(await encode(response), headers=await load_report(request), media_type="application/json")

    @routes.route("POST", MODEL_PATHS, "inference", suffix="/generate_stream", body=dict[str, Any])
    async def generate_stream(request: Request) -> Response:
        """The same for any number of responses, as server-sent events."""
        # Read before the model is called, so that a failure here leaves no request running.
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **await load_report(request)}
        answers = await start_generating(request)
        first = await answers.next()

        async def events() -> AsyncIterator[bytes]:
            response = first
            with answers:
                while True:
                    if response.error is not None:
                        yield b"data: %b\n\n" % error_body(response.error.message)
                    elif not (response.empty and answers.decoupled):
                        yield b"data: %b\n\n" % await encode(response)
                    if response.final:
                        return
                    response = await answers.next()

        # What no model has seen is refused as any other request is.
        if first.error is not None and (not first.model or first.error.code is Code.UNAVAILABLE):
            answers.close()
            raise first.error
        status = 200 if first.error is None else STATUS_OF[first.error.code]
        return StreamingResponse(events(), status, headers, "text/event-stream")
