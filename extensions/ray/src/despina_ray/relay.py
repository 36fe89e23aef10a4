"""A frontend's end of its calls to replicas. Every request gets exactly one final response, and none is run twice."""

import asyncio
import collections
import functools
import logging
from collections.abc import Callable
from typing import Any

from ray.exceptions import RayActorError, RayTaskError
from ray.serve.handle import DeploymentHandle

from despina.plugins.errors import Cancelled, Error, Unavailable, error_for
from despina.plugins.gateway import Callback, Request, Response
from despina.plugins.ipc import RemoteGateway
from despina.plugins.tasks import Signal
from despina_ray.channel import HEARTBEAT, Frame, Packed, RayChannel, pack_request, unpack_response
from despina_ray.replica import pass_frames

log = logging.getLogger("despina")

_REMEMBERED = 4096  # How many lost sequences can be told what became of them.
_LOST = "it was lost with its replica"
_ELSEWHERE = "it has ended or timed out, or it began through another frontend"


def call_error(model: str, exception: BaseException) -> Error:
    """What to tell a client of a call that Ray could not complete."""
    if isinstance(exception, asyncio.CancelledError):
        return Cancelled(f"the request to model '{model}' was cancelled")
    if isinstance(exception, RayActorError):
        return Unavailable(f"a replica of model '{model}' was lost before it answered; send the request again")
    cause = exception.cause if isinstance(exception, RayTaskError) else exception
    log.error("a call to model '%s' failed in Ray: %r", model, cause)
    return Unavailable(f"Ray could not complete the call to model '{model}': {type(cause).__name__}; see the log")


def _failure_of(task: asyncio.Task[Any]) -> BaseException | None:
    return asyncio.CancelledError() if task.cancelled() else task.exception()


def _deliver(callback: Callback, response: Response) -> None:
    try:
        callback(response)
    except Exception:
        log.exception("a response of model '%s' could not be delivered", response.model)


class _Tunnel:
    """A frontend's end of a tunnel. It keeps its requests in order, and on the replica that holds their sequence."""

    def __init__(self, handle: DeploymentHandle[Any], sequence_id: int | str, on_end: Callable[[bool], None]) -> None:
        """`on_end` is called once, when the tunnel takes no more requests, with whether the replica was lost."""
        self._handle = handle
        self._sequence_id = sequence_id
        self._on_end: Callable[[bool], None] | None = on_end
        self._channel = RayChannel()
        self.gateway = RemoteGateway(self._channel)
        self._open: dict[Request, Callback] = {}
        self._unconfirmed: list[Frame] = []
        """The frames that have been sent, and that no reply has yet counted as arrived."""
        self._sender: asyncio.Task[None] | None = None
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(self._ended)

    def submit(self, request: Request, callback: Callback) -> None:
        self._open[request] = callback
        self.gateway.submit_or_refuse(request, functools.partial(self._respond, request))

    def _respond(self, request: Request, response: Response) -> None:
        callback = self._open.pop(request) if response.final else self._open[request]
        _deliver(callback, response)

    def cancel(self, request: Request) -> None:
        self.gateway.cancel(request)
        # With no replica yet, there may never be one to take the cancellation.
        if self._sender is None and all(each.cancelled for each in self._open):
            self._retire(lost=False)
            self.task.cancel()

    def _retire(self, *, lost: bool) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            on_end(lost)

    def _ended(self, task: asyncio.Task[None]) -> None:
        if (error := _failure_of(task)) is not None:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._retire(lost=True)
        for request in list(self._open):
            self._respond(request, Response(error=call_error(request.model, error)))

    async def _run(self) -> None:
        # A replica closes its end only with nothing open, so it never saw whatever is still open here by then.
        while self._open:
            await self._call()
        self._retire(lost=False)

    async def _call(self) -> None:
        self._unconfirmed += self._channel.take()
        replies: Any = self._handle.remote(self._sequence_id, list(self._unconfirmed))
        try:
            async for reply in replies:
                if self._sender is None:
                    self._sender = asyncio.create_task(self._send(*reply))
                    continue
                arrived, frames = reply
                del self._unconfirmed[:arrived]
                self._channel.receive(frames)
        except BaseException:
            replies.cancel()
            raise
        finally:
            sender, self._sender = self._sender, None
            if sender is not None:
                sender.cancel()

    async def _send(self, actor: Any, tunnel: str) -> None:
        """Pass later frames to the replica, one call at a time, since Ray may reorder an async actor's calls."""
        try:
            while True:
                await self._channel.wait(HEARTBEAT)
                frames = self._channel.take()
                self._unconfirmed += frames
                await actor.__ray_call__.remote(pass_frames, tunnel, frames)
        except Exception as error:
            # Nobody knows whether those frames arrived, so they cannot be sent again.
            self._fail(error)
            self.task.cancel()


class Relay:
    """Owns the open requests and sequences of one unit, and their Serve calls. `ClusterGateway` calls it."""

    def __init__(self, handle: DeploymentHandle[Any], activity: Signal) -> None:
        """`activity` is notified when a request or a sequence ends."""
        self._infer = handle.options(method_name="infer")
        self._open_tunnel = handle.options(method_name="open_tunnel", stream=True)
        self._activity = activity
        self.open: dict[Request, _Tunnel | asyncio.Task[Packed]] = {}
        """Each with its tunnel, or the task of its single call."""
        self.sequences: dict[int | str, _Tunnel] = {}
        self._lost: collections.OrderedDict[int | str, None] = collections.OrderedDict()

    def submit(self, request: Request, callback: Callback) -> None:
        respond = functools.partial(self._respond, request, callback)
        if request.streaming or request.sequence_id:
            if request.sequence_start:
                self._lost.pop(request.sequence_id, None)
            self.open[request] = tunnel = self._tunnel_for(request.sequence_id)
            tunnel.submit(request, respond)
        else:
            packed, request.inputs = pack_request(request), {}
            self.open[request] = task = asyncio.create_task(self._call(packed))
            task.add_done_callback(functools.partial(self._call_ended, request.model, respond))

    async def _call(self, packed: Packed) -> Packed:
        reply: Any = self._infer.remote(packed)
        try:
            return tuple(await reply)
        except asyncio.CancelledError:
            reply.cancel()
            raise

    def _call_ended(self, model: str, respond: Callback, task: asyncio.Task[Packed]) -> None:
        error = _failure_of(task)
        _deliver(respond, Response(error=call_error(model, error)) if error else unpack_response(task.result()))

    def _tunnel_for(self, sequence_id: int | str) -> _Tunnel:
        if sequence_id in self.sequences:
            return self.sequences[sequence_id]
        tunnel = _Tunnel(self._open_tunnel, sequence_id, functools.partial(self._tunnel_ended, sequence_id))
        if sequence_id:
            self.sequences[sequence_id] = tunnel
        return tunnel

    def _respond(self, request: Request, callback: Callback, response: Response) -> None:
        if response.final:
            del self.open[request]
            self._activity.notify()
        # A replica cannot know why it has never heard of a sequence.
        if (error := response.error) is not None and error.message.endswith("on the first request of the sequence"):
            cause = _LOST if request.sequence_id in self._lost else _ELSEWHERE
            response.error = error_for(error.code, f"{error.message}; {cause}")
        callback(response)

    def _tunnel_ended(self, sequence_id: int | str, lost: bool) -> None:
        if self.sequences.pop(sequence_id, None) is not None and lost:
            self._lost[sequence_id] = None
            if len(self._lost) > _REMEMBERED:
                self._lost.popitem(last=False)
        self._activity.notify()

    def cancel(self, request: Request) -> None:
        carrier = self.open.get(request)
        if carrier is None or request.cancelled:
            return
        if isinstance(carrier, _Tunnel):
            carrier.cancel(request)
        else:
            request.cancelled = True
            carrier.cancel()

    def pause(self, request: Request, paused: bool) -> None:
        if isinstance(tunnel := self.open.get(request), _Tunnel):
            tunnel.gateway.pause(request, paused)

    async def close(self) -> None:
        carriers = (*self.open.values(), *self.sequences.values())
        tasks = {each.task if isinstance(each, _Tunnel) else each for each in carriers}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
