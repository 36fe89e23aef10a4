"""The one channel between processes. It carries messages, and numbered calls with their replies."""

import abc
import asyncio
import itertools
import logging
import math
import socket
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, NoReturn, Protocol, TypeVar, cast

from despina.base.errors import Error, error_for, explained
from despina.base.gateway import Reply
from despina.base.offload import InOrder, offload
from despina.base.tasks import Tasks
from despina.base.tensors import STRING_COST, packing_work
from despina.ipc import long_texts
from despina.ipc.devices import DeviceCodec
from despina.ipc.frames import Codec, Message, Splitter, pack_error, plain, unpack_error

log = logging.getLogger("despina")

T = TypeVar("T")

_TRIM_SECS = 1.0


class Channel(abc.ABC):
    """One end of a channel. It owns the handlers of the messages that arrive, and the calls that await a reply.

    A message is a kind, such as `"cancel"`, and fields of plain data: JSON's values, and bytes. Messages arrive in
    order. A subclass supplies the transport: it implements `write`, and passes what arrives to `data_received`.
    """

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        # Reentrant, because a finalizer can send in the middle of another frame's encoding.
        self.lock = threading.RLock()
        """Where several threads send, it is held from the first `codec.pack_*` of a frame until its `write`."""
        self.closed: Error | None = None
        """Why the channel has closed, if it has."""
        self.on_close: list[Callable[[Error], None]] = []
        self._splitter = Splitter()
        self._handlers: dict[str, Callable[..., object]] = {"reply": self._on_reply, "trim": self._on_trim}
        self._packed_handlers: dict[str, Callable[..., object]] = {}
        self._numbers = itertools.count(1)
        self._calls: dict[int, Reply[Any]] = {}
        self._answering = Tasks()
        self._incoming = InOrder()

    # Sending.

    @abc.abstractmethod
    def write(self, messages: list[Message], body: bytearray | bytes = b"") -> None:
        """Send `codec.frame(messages, body)` now. The messages are not checked."""

    def send(self, *message: Any) -> None:
        """Raises `TypeError` unless the fields are plain data."""
        checked = plain(message)
        if self.closed is None:
            with self.lock:
                self.write([checked])

    def send_packed(self, pack: Callable[[T, bytearray], Any], record: T, *message: Any) -> None:
        """Send a request or a response as a message's last field. `pack` is the codec's method for it."""
        if self.closed is None:
            body = bytearray()
            with self.lock:
                self.write([(*message, pack(record, body))], body)

    def call(self, kind: str, *fields: Any) -> Reply[Any]:
        """Send `(kind, number, *fields)`, to which the other end owes a `reply`."""
        reply: Reply[Any] = Reply()
        number = next(self._numbers)
        self._calls[number] = reply
        reply.add_done_callback(lambda _: self._calls.pop(number))
        try:
            if self.closed is not None:
                raise error_for(self.closed.code, self.closed.message)
            self.send(kind, number, *fields)
        except Exception as error:
            reply.resolve(None, error)
        return reply

    def reply(self, number: int, result: Any, error: Error | None = None) -> None:
        self.send("reply", number, result, pack_error(error))

    def close(self, error: Error) -> None:
        """Fail the calls that are open, and all later ones, with `error`. Nothing more is sent."""
        self.closed = error
        self.codec.close()
        for reply in list(self._calls.values()):
            reply.resolve(None, error_for(error.code, error.message))
        for callback in self.on_close:
            callback(error)

    # Receiving.

    def on(self, kind: str, handler: Callable[..., object]) -> None:
        """Call `handler(*fields)` for each message of this kind."""
        self._handlers[kind] = handler

    def on_packed(self, kind: str, handler: Callable[..., object]) -> None:
        """Call `handler(body, *fields)`, for a message whose fields need the frame's body to be unpacked."""
        self._packed_handlers[kind] = handler

    def on_call(self, kind: str, handler: Callable[..., Awaitable[Any]]) -> None:
        """On an event loop: reply to each call of this kind with what `await handler(*fields)` returns or raises."""

        async def answer(number: int, result: Awaitable[Any]) -> None:
            try:
                self.reply(number, await result)
            except Exception as error:
                self.reply(number, None, explained(error))

        def begin(number: int, *fields: Any) -> None:
            # Not in the task, so that the call keeps its place among the other messages.
            try:
                self._answering.spawn(answer(number, handler(*fields)))
            except Exception as error:
                self.reply(number, None, explained(error))

        self.on(kind, begin)

    def data_received(self, data: bytes, splitter: Splitter | None = None) -> None:
        """Handle the messages that these bytes complete. A second stream of bytes needs a `splitter` of its own."""
        try:
            for (released, messages), body in (splitter or self._splitter).feed(data):
                if released:
                    with self.lock:
                        self.codec.release(released)
                if self._incoming.waiting or (messages and messages[0][0] == long_texts.KIND):
                    self._receive_with_texts(messages, body)
                    continue
                for message in messages:
                    if message[0] in self._packed_handlers:
                        self._packed_handlers[message[0]](body, *message[1:])
                    else:
                        self._handlers[message[0]](*message[1:])
        except Exception as error:
            self._on_fault(error)

    def messages_received(self, messages: list[Message], body: bytearray | bytes) -> None:
        """Handle the arguments of the other end's `write`, for a transport that carries them whole and has no arena.

        This spares the copies of framing. `data_received` has the same loop inline, to spare a call for each frame.
        """
        for kind, *fields in messages:
            if kind in self._packed_handlers:
                self._packed_handlers[kind](body, *fields)
            else:
                self._handlers[kind](*fields)

    def _receive_with_texts(self, messages: list[Message], body: bytearray) -> None:
        """Handle a frame that has long BYTES tensors, or one that must wait for such a frame."""
        self.messages_received(messages[1:], long_texts.unpack(self.codec.locate_texts(messages[0][1], body), body))

    def _on_fault(self, error: Exception) -> None:
        """A frame could not be read, or its handler raised."""
        raise error

    def _on_reply(self, number: int, result: Any, error: list[Any] | None) -> None:
        if (reply := self._calls.get(number)) is not None:
            reply.resolve(result, unpack_error(error))

    def _on_trim(self, number: int) -> None:
        # Under the lock, since a tensor that left between the trim and the reply would make the reply wrong.
        with self.lock:
            self.reply(number, self.codec.trim())


class LoopChannel(Channel, asyncio.Protocol):
    """An end on an event loop, over a Unix socket. Use it only on that loop."""

    def __init__(self, codec: Codec, on_lost: Callable[[Exception | None], None]) -> None:
        """`on_lost` hears when the socket has closed, with the fault if that was for a frame that made no sense."""
        super().__init__(codec)
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._fault: Exception | None = None
        self._outgoing = InOrder()
        self._trimming = False
        codec.postpones = True
        codec.watch_growth(self._trim_later)

    def twin(self) -> "LoopChannel":
        """An end for a second socket to the same process. It shares this one's handlers and calls.

        It also takes over the trimming of the arenas, so that a long batch on the first socket does not delay that.
        """
        twin = LoopChannel(self.codec, lambda _: None)
        twin._handlers, twin._packed_handlers = self._handlers, self._packed_handlers
        twin._numbers, twin._calls = self._numbers, self._calls
        return twin

    async def connect(self, connected: socket.socket) -> None:
        """Take over a socket. What is sent before this has returned is dropped."""
        await self._loop.create_unix_connection(lambda: self, sock=connected)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.closed is not None:
            self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._incoming.add(lambda: self._on_lost(self._fault))

    def write(self, messages: list[Message], body: bytearray | bytes = b"") -> None:
        transport = self._transport
        if transport is None or transport.is_closing():
            return
        try:
            frame = self.codec.frame(messages, body)
        except long_texts.NotPacked as frame_has:
            job = offload(sum(map(packing_work, frame_has.tensors)), long_texts.pack, frame_has.tensors, owner=self)
            self._write_in_turn(lambda: self.codec.frame_with_texts(messages, body, job.result()), job)
        else:
            if self._outgoing.waiting:
                self._write_in_turn(lambda: frame)
            else:
                transport.write(frame)

    def _write_in_turn(self, frame: Callable[[], bytes], after: asyncio.Future[Any] | None = None) -> None:
        def write() -> None:
            try:
                if self._transport is not None and not self._transport.is_closing():
                    self._transport.write(frame())
            except Exception as error:
                self._on_fault(error)

        self._outgoing.add(write, after)

    def _on_trim(self, number: int) -> None:
        """This end trims by its own timer. A second trim straight after that one would take the blocks in use."""
        self.reply(number, False)

    def _trim_later(self) -> None:
        """Have both ends give back the shared memory of a burst, until none is left.

        The call and its reply also carry each end's released blocks, which an idle channel would never report.
        """

        def ask() -> None:
            self.call("trim").add_done_callback(answered)

        def answered(reply: Future[bool]) -> None:
            self._trimming = False
            if reply.exception() is None and (self.codec.trim() or reply.result()):
                self._trim_later()

        if not self._trimming:
            self._trimming = True
            self._loop.call_later(_TRIM_SECS, ask)

    def _receive_with_texts(self, messages: list[Message], body: bytearray) -> None:
        job = None
        if messages and messages[0][0] == long_texts.KIND:
            located, messages = self.codec.locate_texts(messages[0][1], body), messages[1:]
            size = sum(len(raw) + math.prod(shape) * STRING_COST for raw, shape in located)
            job = offload(size, long_texts.unpack, located, body, owner=self)

        def handle() -> None:
            try:
                if self.closed is None and self._fault is None:
                    self.messages_received(messages, body if job is None else job.result())
            except Exception as error:
                self._on_fault(error)

        self._incoming.add(handle, job)

    def close(self, error: Error) -> None:
        super().close(error)
        if self._transport is not None:
            self._transport.abort()

    def _on_fault(self, error: Exception) -> None:
        log.error("another process sent a frame that cannot be handled", exc_info=error)
        self._fault = error
        if self._transport is not None:
            self._transport.abort()


class CoalescingChannel(LoopChannel):
    """Puts all that one turn of the loop sends into one frame, which pays where many requests cross."""

    def __init__(self, codec: Codec, on_lost: Callable[[Exception | None], None]) -> None:
        super().__init__(codec, on_lost)
        self._messages: list[Message] = []
        self._body = bytearray()

    def send(self, *message: Any) -> None:
        checked = plain(message)
        if not self._messages:
            self._loop.call_soon(self.flush)
        self._messages.append(checked)

    def send_packed(self, pack: Callable[[T, bytearray], Any], record: T, *message: Any) -> None:
        if self.closed is None:
            packed = pack(record, self._body)
            if not self._messages:
                self._loop.call_soon(self.flush)
            self._messages.append((*message, packed))

    def flush(self) -> None:
        messages, body, self._messages, self._body = self._messages, self._body, [], bytearray()
        if messages:
            self.write(messages, body)

    def finish(self) -> None:
        """Close the socket once all that has been sent has left. `on_lost` follows."""
        self.flush()
        if self._transport is not None:
            self._outgoing.add(self._transport.close)


class BlockingChannel(Channel):
    """An end in a process with no event loop. Any thread may send, and waits until the socket has taken the frame."""

    def __init__(self, codec: Codec, connected: socket.socket, on_lost: Callable[[], NoReturn]) -> None:
        super().__init__(codec)
        self._socket = connected
        self._on_lost = on_lost
        self._disowned: Error | None = None
        codec.postpones = True

    def write(self, messages: list[Message], body: bytearray | bytes = b"") -> None:
        try:
            frame = self.codec.frame(messages, body)
        except long_texts.NotPacked as frame_has:
            frame = self.codec.frame_with_texts(messages, body, long_texts.pack(frame_has.tensors))
        try:
            self._socket.sendall(frame)
        except OSError:
            if self._disowned is not None:
                raise self._disowned from None
            self._on_lost()

    def serve(self, source: socket.socket) -> NoReturn:
        """Handle what arrives on a socket, on the calling thread. Another thread may serve another socket."""
        splitter = Splitter()
        while True:
            try:
                data = source.recv(1 << 16)
            except OSError:
                data = b""
            if not data:
                self._on_lost()
            self.data_received(data, splitter)

    def disown(self, error: Error) -> None:
        """For a forked child, whose frames would land in the middle of its parent's: sending now raises `error`."""
        self._disowned = error
        self.lock = threading.RLock()
        self._socket.close()


class DeviceExporter(DeviceCodec, Protocol):
    """The server's end of the exchange of device tensors with one worker. It is called on the engine's loop."""

    importer: str
    """The `module:class` of the `DeviceImporter` that the worker is to build."""

    def attach(self, channel: Channel) -> None:
        """Add the handlers of the importer's messages."""

    def close(self) -> None:
        """The instance has closed, or its worker's process has ended."""
