"""A gRPC service that works on raw bytes and records what it is told, and a thread that serves it on a real socket."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time

import uvloop

from despina.builtin.grpc.http2.connection import Connection
from despina.builtin.grpc.interface import Refusal, Status
from despina.frontends.settings import GrpcSettings, LimitSettings
from despina.plugins.ports import Connections

OVERLOADED = "there is no room"


class Budget:
    """Unlike the server's, it refuses a holder that is alone."""

    def __init__(self, limit=1 << 32):
        self.limit, self.held = limit, {}

    @property
    def taken(self):
        return sum(self.held.values())

    def hold(self, holder, size, force=False):
        assert size >= 0
        growth = size - self.held.get(holder, 0)
        if growth > 0 and self.taken + growth > self.limit and not force:
            return False
        self.held[holder] = size
        if not size:
            del self.held[holder]
        return True

    def could_hold(self, holder, size):
        return self.taken + size - self.held.get(holder, 0) <= self.limit

    def overloaded(self, protocol):
        return OVERLOADED


class Manual:
    """Leaves the answer to the test, and checks the promises of the interface."""

    def __init__(self, stream, credentials):
        self.stream, self.credentials = stream, credentials
        self.messages, self.events = [], []
        self.held = self.ended = False

    @property
    def metadata(self):
        return self.stream.metadata()

    def _note(self, event):
        assert not self.ended, f"{event} after the call had ended"
        self.events.append(event)

    def message(self, data):
        assert not self.held
        assert "half_closed" not in self.events[-2:]
        self._note("message")
        self.messages.append(data)

    def half_closed(self):
        assert "half_closed" not in self.events
        self._note("half_closed")

    def congested(self, congested):
        self._note("congested" if congested else "drained")

    def cancelled(self):
        self._note("cancelled")
        self.ended = True

    def hold(self, held):
        self.held = held
        self.stream.hold(held)

    def reply(self, message):
        self.ended = True
        self.stream.reply(message)

    def finish(self, status, message=""):
        self.ended = True
        self.stream.finish(status, message)


class Unary(Manual):
    """Answers with all that it was sent."""

    def half_closed(self):
        super().half_closed()
        self.reply(b"".join(self.messages))


class Echo(Manual):
    """Sends each message back, and takes no more while they pile up."""

    def message(self, data):
        super().message(data)
        self.stream.send(data if isinstance(data, bytes) else [data])

    def congested(self, congested):
        super().congested(congested)
        self.hold(congested)

    def half_closed(self):
        super().half_closed()
        self.finish(Status.OK)


class Fail(Manual):
    """Ends with the first message as its error."""

    def message(self, data):
        super().message(data)
        self.finish(Status.INVALID_ARGUMENT, bytes(data).decode(errors="replace"))


class Method:
    probe = False

    def __init__(self, service, path, credentials):
        self.service, self.path, self.credentials = service, path, credentials

    def open(self, stream):
        kinds = {b"/test/Manual": Manual, b"/test/Unary": Unary, b"/test/Echo": Echo, b"/test/Fail": Fail}
        if self.path not in kinds:
            raise Refusal(Status.UNIMPLEMENTED, "no such method")
        self.service.calls.append(handler := kinds[self.path](stream, self.credentials))
        self.service.on_open(handler)
        return handler


class EchoService:
    credentials = (b"authorization", b"secret-bin")

    def __init__(self):
        self.budget = Budget()
        self.calls = []
        self.lookups = 0
        self.on_open = lambda handler: None

    def method(self, path, credentials):
        self.lookups += 1
        return Method(self, path, list(credentials))


class EchoServer:
    """A context manager. It fails if the transport let an exception reach the loop."""

    def __init__(self, ssl=None, limits=None, **settings):
        self.service = EchoService()
        self.connections = Connections()
        self.accepted = 0
        self._arguments = self.service, GrpcSettings(**settings), limits or LimitSettings(), self.connections
        self._ssl = ssl
        self._errors = []

    def __enter__(self):
        started = concurrent.futures.Future()
        self._thread = threading.Thread(target=lambda: uvloop.run(self._serve(started)), daemon=True)
        self._thread.start()
        self.port = started.result(60)
        self.address = f"127.0.0.1:{self.port}"
        return self

    def __exit__(self, *exception):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join(60)
        assert not self._errors
        assert not self.connections
        assert self.service.budget.taken == 0

    def on_loop(self, function, *arguments):
        async def run():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result(60)

    def shutdown(self):
        self.on_loop(lambda: [connection.shutdown() for connection in list(self.connections)])

    def _accept(self):
        self.accepted += 1
        return Connection(*self._arguments)

    async def _serve(self, started):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        self._loop.set_exception_handler(lambda loop, context: self._errors.append(context))
        listener = await self._loop.create_server(self._accept, "127.0.0.1", 0, ssl=self._ssl)
        started.set_result(listener.sockets[0].getsockname()[1])
        while not self._stop.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), 0.05)
            for connection in list(self.connections):
                connection.sweep(time.monotonic())
        listener.close()
        while self.connections:
            for connection in list(self.connections):
                connection.abort()
            await asyncio.sleep(0.01)
