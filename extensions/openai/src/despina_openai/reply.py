"""Sends an answer whole or as server-sent events, and drops the work if its client hangs up."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from despina import Error
from despina_openai.errors import body, explain

log = logging.getLogger("despina")

Object = dict[str, Any]
Answer = Object | str | AsyncGenerator[Object, None]

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Without this header, nginx would hold the events back.
    (b"x-accel-buffering", b"no"),
]


class Reply(Response):
    """The status waits for the first event, so a request that its model refuses gets a 400 even if it streams."""

    def __init__(self, work: Callable[[], Awaitable[Answer]]) -> None:
        super().__init__()
        self._work = work
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(send))
        listening = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([answering, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            listening.cancel()
        # Some servers report a hang-up by raising from `send`.
        with contextlib.suppress(asyncio.CancelledError, OSError):
            await answering

    async def _answer(self, send: Send) -> None:
        try:
            answer = await self._work()
            if isinstance(answer, dict | str):
                await _send_whole(send, 200, answer)
            else:
                await self._stream(send, answer)
        except OSError:
            raise
        except Exception as error:
            status, document = _failure(error)
            if self._streaming:
                await send({"type": "http.response.body", "body": _event(document)})
            else:
                await _send_whole(send, status, document)

    async def _stream(self, send: Send, events: AsyncGenerator[Object, None]) -> None:
        async with contextlib.aclosing(events):
            async for event in events:
                if not self._streaming:
                    self._streaming = True
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                await send({"type": "http.response.body", "body": _event(event), "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def _failure(error: Exception) -> tuple[int, Object]:
    if isinstance(error, Error):
        return explain(error)
    if isinstance(error, RecursionError):
        return 400, body(400, "the request is nested too deeply")
    log.error("an OpenAI request failed", exc_info=error)
    return 500, body(500, f"the request failed with {type(error).__name__}; the server's log has the details")


def _event(document: Object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(document)


async def _send_whole(send: Send, status: int, document: Object | str) -> None:
    if isinstance(document, str):
        data, kind = document.encode(), b"text/plain; charset=utf-8"
    else:
        data, kind = msgspec.json.encode(document), b"application/json"
    headers = [(b"content-type", kind), (b"content-length", b"%d" % len(data))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": data})


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
