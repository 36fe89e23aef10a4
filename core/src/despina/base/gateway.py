"""`Gateway`, the one interface to the engine, and the two forms of it that stay within a process.

Frontends, `Client` and models all hold a gateway. It may be the engine itself, or may lead there from another thread
or process; the caller cannot tell.
"""

import abc
import asyncio
import concurrent.futures
import contextlib
import inspect
import threading
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

from despina.base.control import ControlCall, ServerLive
from despina.base.cuda import device as gpus
from despina.base.errors import Error, Unavailable, Unsupported, explained
from despina.base.records import Callback, Request, Response
from despina.base.tasks import Tasks

R = TypeVar("R")
C = TypeVar("C", bound=ControlCall[Any])

_STOPPED = "the server has stopped"


class Reply(concurrent.futures.Future[R]):
    """The coming result of a control call. A coroutine awaits it, and a thread calls `result()`."""

    def __await__(self) -> Generator[Any, None, R]:
        if self.done():
            return self.result()
        return (yield from asyncio.wrap_future(self))

    def resolve(self, result: Any, error: BaseException | None = None) -> None:
        """Give it its result or its error, unless the caller has cancelled it."""
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            if error is None:
                self.set_result(result)
            else:
                self.set_exception(error)

    def follow(self, source: "asyncio.Future[R] | Reply[R]") -> None:
        """End as `source` does."""

        def copy(_: object) -> None:
            if source.cancelled():
                self.resolve(None, Unavailable("Server is stopping"))
            elif (error := source.exception()) is not None:
                self.resolve(None, error)
            else:
                self.resolve(source.result())

        source.add_done_callback(copy)


class Gateway(abc.ABC):
    """Takes inference requests and control calls. No method blocks.

    Call it on the event loop, unless the subclass says that any thread may.
    """

    @abc.abstractmethod
    def submit(self, request: Request, callback: Callback) -> None:
        """Start a request. `callback` later gets each response, of which exactly one is final and comes last.

        A refusal is raised, or arrives as that final response.
        """

    def cancel(self, request: Request) -> None:
        """The caller no longer wants this request. It still ends with a final response."""
        cancel(request)

    def pause(self, request: Request, paused: bool) -> None:
        """Say whether the caller is too far behind to take more of a stream's responses."""
        pause(request, paused)

    @abc.abstractmethod
    def call(self, call: ControlCall[R]) -> Reply[R]:
        """Make a control call. A failure is an `Error` in the reply."""

    def notify(self, call: ControlCall[None]) -> None:
        """Make a control call whose outcome does not matter. Between processes, this spares the reply."""
        self.call(call)

    def check_may_block(self) -> None:  # noqa: B027 - optional
        """Raise if waiting for an answer on this thread would stop the engine itself."""

    def submit_or_refuse(self, request: Request, callback: Callback) -> None:
        """`submit` for a caller that cannot take an exception: a refusal always goes to `callback`."""
        try:
            self.submit(request, callback)
        except Exception as error:
            callback(Response(error=explained(error)))


def cancel(request: Request) -> None:
    """Cancel a request that is in this process's engine."""
    if request.owner is not None and not request.cancelled:
        request.cancelled = True
        request.owner.cancel(request)


def pause(request: Request, paused: bool) -> None:
    """Pause or resume a stream that is in this process's engine."""
    if request.paused != paused:
        request.paused = paused
        if not paused and request.owner is not None:
            request.owner.resume(request)


class LocalGateway(Gateway):
    """A gateway that answers control calls itself, from a table of handlers by the call's type."""

    def __init__(self) -> None:
        self._handlers: dict[type, Callable[[Any], Any]] = {ServerLive: lambda call: not gpus.fault}
        self._answering = Tasks()

    def handle(self, kind: type[C], handler: Callable[[C], Any]) -> None:
        """Answer calls of this type with `handler`, in place of any earlier one. It may be async."""
        self._handlers[kind] = handler

    def handler(self, kind: type[C]) -> Callable[[C], Any]:
        """The present handler, for one that wraps it."""
        return self._handlers[kind]

    def unhandled(self, call: ControlCall[Any]) -> Error:
        """The answer to a call that has no handler."""
        return Unsupported(f"this server does not answer {type(call).__name__} calls")

    def call(self, call: ControlCall[R]) -> Reply[R]:
        reply: Reply[R] = Reply()
        try:
            if type(call) not in self._handlers:
                raise self.unhandled(call)
            result = self._handlers[type(call)](call)
        except Exception as error:
            reply.resolve(None, explained(error))
            return reply
        if not inspect.isawaitable(result):
            reply.resolve(result)
            return reply
        task = self._answering.spawn(_explaining(result))
        reply.follow(task)

        def cancel_with_reply(_: object) -> None:
            if reply.cancelled():
                task.get_loop().call_soon_threadsafe(task.cancel)

        reply.add_done_callback(cancel_with_reply)
        return reply


async def _explaining(work: Awaitable[R]) -> R:
    try:
        return await work
    except Exception as error:
        raise explained(error) from None


class ThreadsafeGateway(Gateway):
    """Lets any thread use a gateway that belongs to an event loop. Make it on that loop."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()

    def submit(self, request: Request, callback: Callback) -> None:
        if not self.post(self._gateway.submit_or_refuse, request, callback):
            callback(Response(error=Unavailable(_STOPPED)))

    def cancel(self, request: Request) -> None:
        self.post(self._gateway.cancel, request)

    def pause(self, request: Request, paused: bool) -> None:
        self.post(self._gateway.pause, request, paused)

    def call(self, call: ControlCall[R]) -> Reply[R]:
        reply: Reply[R] = Reply()
        if not self.post(lambda: reply.follow(self._gateway.call(call))):
            reply.resolve(None, Unavailable(_STOPPED))
        return reply

    def notify(self, call: ControlCall[None]) -> None:
        self.post(self._gateway.notify, call)

    def check_may_block(self) -> None:
        if threading.get_ident() == self._loop_thread and not self._loop.is_closed():
            raise Error("this call would block the server's own event loop; await it, or use asyncio.to_thread")

    def post(self, function: Callable[..., object], *arguments: Any) -> bool:
        """Run a function on the loop. False if the loop has closed, since a model's own threads can outlive it."""
        try:
            self._loop.call_soon_threadsafe(function, *arguments)
        except RuntimeError:
            return False
        return True


def ask(gateway: Gateway, call: ControlCall[R]) -> R:
    """Make a control call from a thread, and wait for its result."""
    gateway.check_may_block()
    return gateway.call(call).result()
