"""The routes under `/v1`. Parsing, model look-ups and templates run in threads, off the server's event loop."""

import asyncio
import contextlib
import pkgutil
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter, Request, Response

from despina import Client
from despina.plugins.errors import NotFound
from despina_openai.reply import Answer, Object, Reply
from despina_openai.target import Target

# Each path's class, summary and example. Classes are given by name, so that they are imported only at first use.
_JOBS = {
    "/chat/completions": (
        "despina_openai.chat:Chat",
        "Continue a conversation",
        {"model": "smollm", "messages": [{"role": "user", "content": "Hello"}]},
    ),
    "/completions": ("despina_openai.completions:Completion", "Continue a text", {"model": "smollm", "prompt": "Once"}),
    "/embeddings": ("despina_openai.embeddings:Embeddings", "Embed texts", {"model": "embed", "input": ["Hello"]}),
}


def router(client: Client) -> APIRouter:
    routes = APIRouter()
    started = int(time.time())
    # Not the loop's own pool: these threads wait for the engine, which may be waiting for that.
    # There are many, since a look-up may last as long as a load on demand.
    threads = ThreadPoolExecutor(64, "openai")

    def in_thread(function: Any, *arguments: Any) -> "asyncio.Future[Any]":
        return asyncio.get_running_loop().run_in_executor(threads, function, *arguments)

    def card(name: str) -> Object:
        return {"id": name, "object": "model", "created": started, "owned_by": "despina"}

    def cards() -> Object:
        names = []
        for name in dict.fromkeys(row["name"] for row in client.index(ready=True)):
            with contextlib.suppress(NotFound):  # Unloaded meanwhile.
                if (target := Target(client, name)).usable:
                    names += [name, *(f"{name}:{adapter}" for adapter in target.adapters)]
        return {"object": "list", "data": list(map(card, names))}

    def one_card(name: str) -> Object:
        # KServe v1 asks at the same path whether a model of any kind is ready.
        return card(name) | {"name": name, "ready": client.ready(Target(client, name).name)}

    @routes.get("/models", summary="List the models that make text or embeddings")
    async def list_models() -> Response:
        return Reply(lambda: in_thread(cards))

    @routes.get("/models/{name:path}", summary="Describe a model, and say whether it is ready")
    async def get_model(name: str) -> Response:
        return Reply(lambda: in_thread(one_card, name))

    def add_job(path: str, kind: str, summary: str, example: object) -> None:
        content = {"application/json": {"schema": {"type": "object"}, "example": example}}

        @routes.post(path, summary=summary, openapi_extra={"requestBody": {"required": True, "content": content}})
        async def run(request: Request) -> Response:
            body, trace = await request.body(), request.headers.get("traceparent", "")

            async def work() -> Answer:
                job = await in_thread(lambda: pkgutil.resolve_name(kind)(client, body, trace))
                answer: Answer = job.chunks() if job.stream else await job.whole()
                return answer

            return Reply(work)

    for path, job in _JOBS.items():
        add_job(path, *job)
    return routes
