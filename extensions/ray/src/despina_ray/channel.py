"""How requests cross to a replica, and the replica's end of that.

A stream, or all the steps of a sequence, take a tunnel: one long Serve call that carries the core's channel. While a
tunnel is open, Serve counts it as load and does not take its replica away. Any other request is the argument of a
Serve call of its own, with no channel, since setting one up would cost several times as much as encoding the request.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Iterable
from typing import Any, TypeVar

from despina.plugins.engine import Engine
from despina.plugins.errors import Cancelled, Error
from despina.plugins.gateway import Callback, ControlCall, Gateway, Reply, Request, Response
from despina.plugins.ipc import Channel, Codec, GatewayServer

R = TypeVar("R")

Frame = tuple[list[Any], bytearray | bytes]
"""Messages, and the body that holds their tensors. Ray serializes it."""
Packed = tuple[Any, ...]
"""A single call's request or response, as plain data and bytes."""

HEARTBEAT = 10.0
"""The most seconds between a frontend's calls into a tunnel. With nothing to send, it sends no frames."""

_SILENCE_LIMIT = 12 * HEARTBEAT
_SEQUENCE_CHECK = 1.0  # Seconds between checks of whether a tunnel's sequence has timed out.
_BACKLOG = 64  # Frames that Ray has yet to take, at which the model is made to wait.

# The fields of a request that the codec leaves out, since only an engine reads them.
_ENGINE_FIELDS = ("signature", "timed", "top_classes", "wire")
_CODEC = Codec()  # With no shared memory it has no state, so all single calls can share it.


def pack_request(request: Request) -> Packed:
    """For a single call."""
    body = bytearray()
    extra = {name: value for name in _ENGINE_FIELDS if (value := getattr(request, name))}
    return _CODEC.pack_request(request, body), body, extra


async def answer_once(engine: Engine, packed: Packed) -> Packed:
    """Run a single call's request, on the engine's loop, and pack its response."""
    fields, body, extra = packed
    request = _CODEC.unpack_request(fields, body)
    vars(request).update(extra)
    request.received = time.monotonic_ns()  # The frontend's clock is another machine's.
    answer: asyncio.Future[Response] = asyncio.get_running_loop().create_future()

    def respond(response: Response) -> None:
        if not answer.done():
            answer.set_result(response)

    try:
        engine.submit_or_refuse(request, respond)
        response, body = await answer, bytearray()
        return _CODEC.pack_response(response, body), body, response.model, response.version, response.id
    except Error as error:  # An output that cannot leave its GPU.
        return _CODEC.pack_response(Response(error=error), bytearray()), b"", "", "", request.id
    finally:
        engine.cancel(request)


def unpack_response(packed: Packed) -> Response:
    response = _CODEC.unpack_response(*packed[:2])
    response.model, response.version, response.id = packed[2:]
    return response


class RayChannel(Channel):
    """Holds the frames that are written to it until a Ray call takes them. Use it on one event loop."""

    def __init__(self) -> None:
        super().__init__(Codec())
        self.outbox: list[Frame] = []
        self._written = asyncio.Event()

    def write(self, messages: list[Any], body: bytearray | bytes = b"") -> None:
        self.outbox.append((messages, body))
        self._written.set()

    async def wait(self, seconds: float) -> None:
        """Until there is a frame to take, or for that long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._written.wait()

    def take(self) -> list[Frame]:
        frames, self.outbox = self.outbox, []
        self._written.clear()
        return frames

    def receive(self, frames: Iterable[Frame]) -> None:
        for messages, body in frames:
            self.messages_received(messages, body)


class ReplicaEnd(Gateway):
    """Serves one tunnel from a replica's engine, and owns that tunnel's open requests.

    It stands between the core's `GatewayServer` and the engine, so that it can also pause a stream that Ray is slow to
    carry. `Replica` makes it, and uses it on the engine's loop.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._channel = RayChannel()
        self._server = GatewayServer(self._channel, self)
        self._open: dict[Request, bool] = {}
        """Each with whether the frontend has paused it."""
        self._unconfirmed = 0
        """How many frames have arrived since the last reply."""
        self._last_heard = time.monotonic()

    def receive(self, frames: list[Frame]) -> None:
        """A closed end takes nothing. The frontend then sends those frames again, in a new tunnel."""
        if self._channel.closed is None:
            self._last_heard = time.monotonic()
            self._unconfirmed += len(frames)
            self._channel.receive(frames)

    async def next_reply(self, sequence_id: int | str) -> tuple[int, list[Frame]] | None:
        """The next reply: how many more frames have arrived, and the frames for the frontend.

        None means that this end has closed, since every request has ended and the engine holds no such sequence.
        """
        while not self._channel.outbox:
            if not self._open and not self._holds(sequence_id):
                self.close()
                return None
            if time.monotonic() - self._last_heard > _SILENCE_LIMIT:
                raise ConnectionError(f"the frontend has been silent for {_SILENCE_LIMIT:g} s")
            await self._channel.wait(_SEQUENCE_CHECK)
        reply = self._unconfirmed, self._channel.take()
        self._unconfirmed = 0
        for request in list(self._open):
            self._apply_backpressure(request)
        return reply

    def _holds(self, sequence_id: int | str) -> bool:
        return bool(sequence_id) and any(model.holds_sequence(sequence_id) for model in self._engine.registry)

    def close(self) -> None:
        """Cancel the requests that are still open, and drop their responses."""
        self._channel.close(Cancelled("the frontend's call has ended"))
        self._channel.take()
        self._server.cancel_all()

    # The gateway, which only the `GatewayServer` calls.

    def submit(self, request: Request, callback: Callback) -> None:
        request.received = time.monotonic_ns()  # The frontend's clock is another machine's.
        self._open[request] = request.paused
        self._engine.submit_or_refuse(request, functools.partial(self._respond, request, callback))

    def _respond(self, request: Request, callback: Callback, response: Response) -> None:
        if response.final:
            del self._open[request]
        callback(response)
        self._apply_backpressure(request)

    def cancel(self, request: Request) -> None:
        self._engine.cancel(request)

    def pause(self, request: Request, paused: bool) -> None:
        if request in self._open:
            self._open[request] = paused
            self._apply_backpressure(request)

    def _apply_backpressure(self, request: Request) -> None:
        if request in self._open:
            self._engine.pause(request, self._open[request] or len(self._channel.outbox) >= _BACKLOG)

    def call(self, call: ControlCall[R]) -> Reply[R]:
        return self._engine.call(call)
