"""The routes. Parsing, model look-ups and templates run in threads, off the server's event loop."""

import asyncio
import contextlib
import pkgutil
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter, Request, Response

from despina import Client
from despina.plugins.errors import NotFound
from despina.plugins.routes import Routes
from despina_openai.reply import Answer, Object, Reply
from despina_openai.target import Target

_STARTED = int(time.time())
_RERANK = "despina_openai.rerank:Rerank"
# Each path's class, summary and example. Classes are given by name, so that they are imported only at first use.
_JOBS = {
    "/chat/completions": (
        "despina_openai.chat:Chat",
        "Continue a conversation",
        {"model": "smollm", "messages": [{"role": "user", "content": "Hello"}]},
    ),
    "/completions": ("despina_openai.completions:Completion", "Continue a text", {"model": "smollm", "prompt": "Once"}),
    "/embeddings": ("despina_openai.embeddings:Embeddings", "Embed texts", {"model": "embed", "input": ["Hello"]}),
    "/rerank": (
        _RERANK,
        "Order documents by how well they answer a query",
        {"model": "ms-marco-MiniLM-L6-v2", "query": "Who purrs?", "documents": ["Dogs bark.", "Cats purr."]},
    ),
}
_UPLOADS = {
    "/audio/transcriptions": ("despina_openai.transcriptions:Transcription", "Turn speech into text"),
    "/audio/translations": ("despina_openai.transcriptions:Translation", "Turn speech into English text"),
}
_UPLOAD_SCHEMA = {
    "type": "object",
    "required": ["file", "model"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        **{name: {"type": "string"} for name in ("model", "language", "prompt")},
        "response_format": {"enum": ["json", "text", "srt", "vtt", "verbose_json"]},
    },
}


class _Runner:
    """Answers requests for one router."""

    def __init__(self, client: Client) -> None:
        self._client = client
        # Not the loop's own pool: these threads wait for the engine, which may be waiting for that.
        # There are many, since a look-up may last as long as a load on demand.
        self._threads = ThreadPoolExecutor(64, "openai")

    def in_thread(self, function: Any, *arguments: Any) -> "asyncio.Future[Any]":
        return asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def reply(self, kind: str, request: Request, *arguments: str) -> Response:
        """`kind` names the class that reads the request, which also gets the `arguments`."""
        body, trace = await request.body(), request.headers.get("traceparent", "")

        async def work() -> Answer:
            job = await self.in_thread(lambda: pkgutil.resolve_name(kind)(self._client, body, trace, *arguments))
            answer: Answer = job.chunks() if job.stream else await job.whole()
            return answer

        return Reply(work)


def add_second_rerank(routes: Routes) -> None:
    """The second version of Cohere's API has its path under the prefix of the server's own routes."""
    runner = _Runner(routes.client)

    @routes.route("POST", "/v2/rerank", "inference", body=Object)
    async def rerank(request: Request) -> Response:
        """The same as /v1/rerank."""
        return await runner.reply(_RERANK, request)


def model_card(name: str) -> Object:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "despina"}


def router(client: Client) -> APIRouter:
    routes, runner = APIRouter(), _Runner(client)

    def cards() -> Object:
        names = []
        for name in dict.fromkeys(row["name"] for row in client.index(ready=True)):
            with contextlib.suppress(NotFound):  # Unloaded meanwhile.
                if (target := Target(client, name)).usable:
                    names += [name, *(f"{name}:{adapter}" for adapter in target.adapters)]
        return {"object": "list", "data": list(map(model_card, names))}

    def one_card(name: str) -> Object:
        # KServe v1 asks at the same path whether a model of any kind is ready.
        return model_card(name) | {"name": name, "ready": client.ready(Target(client, name).name)}

    @routes.get("/models", summary="List the models that these routes can use")
    async def list_models() -> Response:
        return Reply(lambda: runner.in_thread(cards))

    @routes.get("/models/{name:path}", summary="Describe a model, and say whether it is ready")
    async def get_model(name: str) -> Response:
        return Reply(lambda: runner.in_thread(one_card, name))

    def add_job(path: str, kind: str, summary: str, example: object) -> None:
        content = {"application/json": {"schema": {"type": "object"}, "example": example}}

        @routes.post(path, summary=summary, openapi_extra={"requestBody": {"required": True, "content": content}})
        async def run(request: Request) -> Response:
            return await runner.reply(kind, request)

    def add_upload(path: str, kind: str, summary: str) -> None:
        content = {"multipart/form-data": {"schema": _UPLOAD_SCHEMA}}

        @routes.post(path, summary=summary, openapi_extra={"requestBody": {"required": True, "content": content}})
        async def upload(request: Request) -> Response:
            return await runner.reply(kind, request, request.headers.get("content-type", ""))

    for path, job in _JOBS.items():
        add_job(path, *job)
    for path, upload in _UPLOADS.items():
        add_upload(path, *upload)
    return routes
