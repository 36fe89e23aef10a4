"""Runs a request, which its connection has read and admitted already, through an ASGI application."""

import asyncio
import contextlib
import re
from collections.abc import Iterable
from typing import Any

from fastapi import HTTPException
from starlette.types import ASGIApp, Message

from despina.base.errors import Cancelled, Error, InvalidArgument
from despina.base.offload import offload, reserve
from despina.base.tasks import Signal
from despina.base.tensors import copy_bytes
from despina.frontends.http.connection import Connection, StreamedReply
from despina.frontends.http.extension_gateway import serving
from despina.frontends.http.head import Head
from despina.frontends.http.replies import Refusal
from despina.protocol.json_pieces import as_utf8, count_values
from despina.protocol.limits import LIGHT, MAX_CONTAINERS_AT_ONCE, MAX_VALUES_AT_ONCE
from despina.protocol.plan import Buffer

# The connection has acted on these.
_HOP_BY_HOP = (b"connection", b"content-length", b"expect", b"transfer-encoding", b"upgrade")
_NAME = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_MAY_BE_JSON = re.compile(rb"[\s\x00\xef\xbb\xbf\xfe\xff]*(?:[\[{]|\Z)")  # After any byte-order mark.
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


def run_application(app: ASGIApp, connection: Connection, head: Head, body: Buffer) -> None:
    """With `app` bound, an action. A route finds `head`, `take_body`, `received` and `charge` in `request.state`."""
    exchange = _Exchange(connection, body)
    connection.on_event = exchange.on_event
    connection.port.tasks.spawn(exchange.run(app, _scope(connection, head, body, exchange)))


def _scope(connection: Connection, head: Head, body: Buffer, exchange: "_Exchange") -> dict[str, Any]:
    route, info = head.route, connection.transport.get_extra_info
    headers = [pair for pair in head.fields.headers.items() if pair[0] not in _HOP_BY_HOP]
    return {
        "type": "http",
        # Up to 2.3, an application learns of a hang-up from `receive`, and `send` does not raise.
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.0" if route.is_http10 else "1.1",
        "scheme": "http" if info("ssl_object") is None else "https",
        "server": (info("sockname") or ())[:2] or None,
        "client": (info("peername") or ())[:2] or None,
        "method": route.method,
        "root_path": "",
        "path": route.path,
        "raw_path": route.raw_path,
        "query_string": route.query,
        "headers": [*headers, (b"content-length", b"%d" % len(body))],
        "state": {
            "head": head,
            "body": body,
            "take_body": exchange.take_body,
            "received": connection.started,
            "charge": exchange.charge,
            "connection": connection,
        },
    }


def _checked(body: Buffer) -> bytes:
    """A body that an application is about to parse in one go, perhaps on the loop. So JSON has lower limits here."""
    whole = copy_bytes(body)
    # Many routes parse JSON whatever the Content-Type says.
    if _MAY_BE_JSON.match(whole, 0, 1024):
        text = whole
        with contextlib.suppress(InvalidArgument):  # It may be a file after all.
            text = as_utf8(whole)
        reserve(count_values(text, MAX_VALUES_AT_ONCE, MAX_CONTAINERS_AT_ONCE).cost)
    return whole


class _Exchange:
    """The `receive` and `send` of one request."""

    def __init__(self, connection: Connection, body: Buffer) -> None:
        self._connection = connection
        self._body = body
        self._unread = True
        self._charge = connection.admission.charge("http", connection)
        self._reply: StreamedReply | None = None
        self._answered = False
        """From then on, the connection belongs to the next request."""
        self._changed = Signal()

    async def run(self, app: ASGIApp, scope: dict[str, Any]) -> None:
        """After a hang-up the route still holds its body, so the request counts until the route returns."""
        serving.set((self._connection, scope["state"]["head"]))
        self._connection.hold(0)  # Now that it has been admitted, its `claim` may have changed.
        try:
            # The application's handler has logged the exception, which Starlette then raises again.
            with contextlib.suppress(Exception):
                await app(scope, self._receive, self._send)
        finally:
            if not self._answered:
                self._set_answered()
                refusal = Refusal(500, "the route ended without a valid response")
                if self._reply is None:
                    self._connection.refuse(refusal)
                else:
                    self._reply.fail(refusal)

    def take_body(self) -> Buffer:
        """For a route that keeps to the limits by itself. `receive` will then only tell of a hang-up."""
        self._unread = False
        return self._body

    def charge(self, size: int) -> None:
        if self._is_over():
            raise Cancelled("the client has hung up")
        self._charge(size)

    def on_event(self, event: str) -> None:
        self._changed.notify()

    def _set_answered(self) -> None:
        self._answered = True
        self._changed.notify()

    def _is_over(self) -> bool:
        return self._answered or self._connection.transport.is_closing()

    async def _receive(self) -> Message:
        if self._unread and not self._is_over():
            body = self.take_body()
            try:
                if len(body) > LIGHT:
                    model = self._connection.claim().model
                    whole = await offload(len(body), _checked, body, charge=self.charge, owner=model)
                else:
                    whole = bytes(body)
            except Error as error:
                # FastAPI would hide the message of any other exception.
                refusal = Refusal.of(error)
                raise HTTPException(refusal.status, refusal.message) from None
            return {"type": "http.request", "body": whole, "more_body": False}
        await self._changed.wait_until(self._is_over)
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if self._connection.congested:
            await self._changed.wait_until(lambda: self._is_over() or not self._connection.congested)
        elif self._connection.outgoing.full:
            await asyncio.sleep(0)  # A route that never waits would fill its share in one turn of the loop.
        if self._answered:
            raise RuntimeError(f"the ASGI message {message['type']} came after the response had ended")
        if self._reply is None and message["type"] == "http.response.start":
            self._reply = self._start(message["status"], message.get("headers", ()))
        elif self._reply is not None and message["type"] == "http.response.body":
            last = not message.get("more_body", False)
            self._reply.write(message.get("body", b""), last=last)
            if last:
                self._set_answered()
        else:
            raise RuntimeError(f"the ASGI message {message['type']} is out of order")

    def _start(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> StreamedReply:
        if not 200 <= status <= 599:
            raise RuntimeError(f"{status} is not the status of a final response")
        lines, length = [], None
        for name, value in headers:
            if not _NAME.fullmatch(name) or _CONTROL.search(value):
                raise RuntimeError(f"the response's header {name!r} has a character that HTTP does not allow")
            lower = name.lower()
            if lower == b"content-length":
                if not value.isdigit():
                    raise RuntimeError("the response's Content-Length is not a number")
                length = int(value)
            elif lower == b"connection":
                if b"close" in value.lower():
                    self._connection.close_after_reply()
            elif lower != b"transfer-encoding":
                lines.append(b"%b: %b\r\n" % (name, value))
        return StreamedReply(self._connection, status, b"".join(lines), length)
