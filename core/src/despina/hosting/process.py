"""Hosts an instance in a worker process. This is the server's end."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Awaitable, Iterable, Mapping
from typing import Any, cast

from despina.base.control import unpack_call
from despina.base.datatypes import BY_NAME
from despina.base.errors import Error, as_error
from despina.base.gateway import Gateway
from despina.base.records import Request, Response
from despina.base.tasks import Tasks
from despina.hosting.child import Child
from despina.hosting.environments import Environment
from despina.hosting.host import Host, Listener
from despina.hosting.lender import CudaIpcExporter
from despina.hosting.runner import InstanceSpec, Times
from despina.ipc.frames import Splitter, pack_error, unpack_error

log = logging.getLogger("despina")

# How long a worker's socket and its process may outlive each other, in seconds.
_LINGER = 2.0

# Bytes of tensors after which no more requests are sent ahead.
_AHEAD_BYTES = 64 << 10


class ProcessHost(Host, asyncio.Protocol):
    queues = True

    def __init__(
        self,
        name: str,
        listener: Listener,
        gateway: Gateway,
        modules: Iterable[str],
        environment: Environment | None,
        gpu_pools: Mapping[int, int] | None = None,
    ) -> None:
        """`gpu_pools` has the limit of each GPU's pool, in bytes, where that is not the default."""
        self._name = name
        self._listener = listener
        self._gateway = gateway
        self._loop = asyncio.get_running_loop()
        self._child = Child(name, modules, environment, self._exited)
        self.pid = self._child.pid
        self._log_level = log.level
        self._codec = self._child.codec
        self._codec.devices = self._lender = CudaIpcExporter(name, gpu_pools or {}, listener.crossed)
        self._takes_device_tensors = False
        self._splitter = Splitter()
        self._numbers = itertools.count(1)
        self._open: dict[int, Request] = {}
        self._batches: collections.deque[list[Request]] = collections.deque()
        self._inner: dict[int, Request] = {}
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._tasks = Tasks()
        self._ending = self._killed_for = ""
        self._hung_up = self._stopping = False
        self._gone = asyncio.Event()
        self._connected = self._loop.create_task(self._connect())

    async def _connect(self) -> None:
        control, _ = await self._loop.create_unix_connection(asyncio.Protocol, sock=self._child.control)
        self._control = control
        await self._loop.create_unix_connection(lambda: self, sock=self._child.work)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._work = cast(asyncio.Transport, transport)

    async def _ask(self, kind: str, *fields: Any) -> Any:
        await asyncio.shield(self._connected)
        if self._gone.is_set():
            raise Error(self._reason)
        number = next(self._numbers)
        future = self._asked[number] = self._loop.create_future()
        self._write(self._control if kind == "ready" else self._work, kind, number, *fields)
        try:
            return await future
        finally:
            del self._asked[number]

    def _write(self, transport: asyncio.Transport, kind: str, *fields: Any) -> None:
        _transmit(transport, self._codec.frame(kind, *fields))

    async def describe(self, spec: InstanceSpec) -> dict[str, Any]:
        return dict(await self._ask("describe", dataclasses.asdict(spec)))

    async def start(self, spec: InstanceSpec) -> dict[str, Any]:
        started = dict(await self._ask("start", dataclasses.asdict(spec)))
        self._takes_device_tensors = started["device_tensors"]
        return started

    async def probe_rows(self) -> dict[str, Any] | None:
        found: dict[str, Any] | None = await self._ask("rows")
        return found

    async def ready(self) -> bool:
        return bool(await self._ask("ready"))

    def execute(self, batch: list[Request]) -> None:
        if log.level != self._log_level:
            self._follow_log_level()
        body, packed = bytearray(), []
        for request in batch:
            packed.append(self._pack(request, body))
        self._batches.append(batch)
        _transmit(self._work, self._codec.quick_frame("batch", packed, body=body))

    def execute_ahead(self, batches: Iterable[list[Request]]) -> None:
        if log.level != self._log_level:
            self._follow_log_level()
        codec, body, packed = self._codec, bytearray(), []
        blocks = codec.blocks_filled
        try:
            for batch in batches:
                packed.append(self._pack(batch[0], body))
                self._batches.append(batch)
                if len(body) >= _AHEAD_BYTES or codec.blocks_filled != blocks:
                    break
        finally:
            _transmit(self._work, codec.quick_frame("ahead", packed, body=body))

    def _follow_log_level(self) -> None:
        self._log_level = log.level
        self._write(self._work, "level", log.getEffectiveLevel())

    def _pack(self, request: Request, body: bytearray) -> tuple[int, list[Any]]:
        packed = self._codec.pack_request(request, body, self._takes_device_tensors)
        ticket = request.ticket = request.ticket or next(self._numbers)
        self._open[ticket] = request
        return ticket, packed

    def cancel(self, request: Request) -> None:
        ended = request.owner is None
        if ended:
            self._open.pop(request.ticket, None)
        self._write(self._control, "cancel", request.ticket, ended)

    def confirm(self, request: Request, cost: int) -> None:
        self._write(self._control, "confirm", request.ticket, cost)

    def kill(self, reason: str) -> None:
        self._killed_for = self._killed_for or reason
        self._child.kill()

    async def stop(self, timeout: float) -> None:
        self._stopping = True
        try:
            if not self._gone.is_set():
                await asyncio.wait_for(self._ask("close"), timeout)
        except asyncio.TimeoutError:
            log.warning("instance '%s' did not close in time; killing its worker", self._name)
            self._child.kill()
        except Error as error:
            log.error("instance '%s' failed to close: %s", self._name, error)
        except asyncio.CancelledError:
            self._child.kill()
            raise
        # Exit handlers get a moment; threads that the model left running do not get more.
        deadline = self._loop.call_later(_LINGER, self._child.kill)
        await self._gone.wait()
        deadline.cancel()

    def data_received(self, data: bytes) -> None:
        try:
            for frame, body in self._splitter.feed(data):
                if frame[0]:
                    self._codec.release(frame[0])
                if frame[1] == "done":
                    self._on_done(frame[2], frame[3], body)
                else:
                    getattr(self, f"_on_{frame[1]}")(*frame[2:], body)
        except Exception as error:
            log.exception("instance '%s' sent a frame that cannot be handled", self._name)
            self._work.abort()
            self.kill(f"broke the worker protocol ({type(error).__name__}: {error}) and was killed")

    def _on_done(self, answers: list[Any], times: Times, body: bytearray) -> None:
        responses: list[Response | None] = []
        for request in self._batches.popleft():
            answer = answers[len(responses)]
            responses.append(answer and self._codec.unpack_response(answer, body))
            if answer or request.answered:
                self._open.pop(request.ticket, None)
        self._listener.batch_done(responses, times)

    def _on_response(self, ticket: int, packed: list[Any], body: bytearray) -> None:
        response = self._codec.unpack_response(packed, body)
        if (request := self._open.get(ticket)) is not None:
            if response.final:
                request.answered = True
                del self._open[ticket]
            self._listener.responded(request, response)

    def _on_reschedule(self, ticket: int, _: bytearray) -> None:
        if (request := self._open.get(ticket)) is not None:
            self._listener.rescheduled(request)

    def _on_reply(self, number: int, result: Any, error: list[Any] | None, _: bytearray) -> None:
        future = self._asked.get(number)
        if future is not None and not future.done():
            if (failure := unpack_error(error)) is None:
                future.set_result(result)
            else:
                future.set_exception(failure)

    def _on_log(self, fields: dict[str, Any], _: bytearray) -> None:
        logging.getLogger(fields["name"]).handle(logging.makeLogRecord(fields))

    def _on_submit(self, ticket: int, packed: list[Any], parents: list[int], body: bytearray) -> None:
        request = self._inner[ticket] = self._codec.unpack_request(packed, body)
        request.parents = [self._open[parent] for parent in parents if parent in self._open]
        self._gateway.submit_or_refuse(request, functools.partial(self._forward, ticket))

    def _forward(self, ticket: int, response: Response) -> None:
        if response.final:
            del self._inner[ticket]
        if self._gone.is_set():
            return
        body = bytearray()
        try:
            packed = self._codec.pack_response(response, body)
        except Error as error:  # A device tensor that cannot even be copied to the host.
            packed = self._codec.pack_response(Response(final=response.final, error=error), body)
        origin = (response.model, response.version, response.id)
        _transmit(self._control, self._codec.quick_frame("response", ticket, packed, origin, body=body))

    def _on_cancel(self, ticket: int, _: bytearray) -> None:
        if ticket in self._inner:
            self._gateway.cancel(self._inner[ticket])

    def _on_pause(self, ticket: int, paused: bool, _: bytearray) -> None:
        if ticket in self._inner:
            self._gateway.pause(self._inner[ticket], paused)

    def _on_notify(self, packed: list[Any], _: bytearray) -> None:
        self._gateway.notify(unpack_call(packed))

    def _on_call(self, number: int, packed: list[Any], _: bytearray) -> None:
        self._answer(number, self._gateway.call(unpack_call(packed)))

    def _answer(self, number: int, result: Awaitable[Any]) -> None:
        async def answer() -> None:
            try:
                self._write(self._control, "reply", number, await result, None)
            except Exception as error:
                self._write(self._control, "reply", number, None, pack_error(as_error(error)))

        self._tasks.spawn(answer())

    # Device tensors.

    def _on_borrow(self, number: int, uuid: str, sizes: list[int], _: bytearray) -> None:
        self._answer(number, self._lender.grant(uuid, sizes))

    def _on_returned(self, numbers: list[int], _: bytearray) -> None:
        self._lender.take_back(numbers)

    def _on_opened(self, count: int, _: bytearray) -> None:
        self._lender.opened(count)

    def _on_fell_back(self, reason: str, detail: str, _: bytearray) -> None:
        self._lender.fell_back(reason, detail)

    def _on_fetch(
        self, number: int, place: list[Any], datatype: str, shape: list[int], reason: str, detail: str, _: bytearray
    ) -> None:
        """The worker cannot open a tensor that it was sent."""
        self._lender.unreachable(place[0], reason, detail)
        try:
            response = Response({"": self._lender.find(place, BY_NAME[datatype].dtype, shape).to_host()})
        except Error as error:
            response = Response(error=error)
        body = bytearray()
        packed = self._codec.pack_response(response, body)
        _transmit(self._control, self._codec.quick_frame("fetched", number, packed, body=body))

    # A worker has gone once its process has ended and its last frame has been read.

    def connection_lost(self, error: Exception | None) -> None:
        self._hung_up = True
        if self._ending:
            self._finish()
        else:
            self._loop.call_later(_LINGER, self.kill, "closed its connection and was killed")

    def _exited(self, ending: str) -> None:
        self._ending = ending
        if self._hung_up:
            self._finish()
        else:
            self._loop.call_later(_LINGER, self._finish)

    @property
    def _reason(self) -> str:
        return f"the worker of instance '{self._name}' {self._killed_for or self._ending}"

    def _finish(self) -> None:
        if self._gone.is_set():
            return
        self._gone.set()
        self._codec.close()
        with contextlib.suppress(AttributeError):  # It may have died before both sockets were connected.
            self._control.abort()
            self._work.abort()
        for future in self._asked.values():
            if not future.done():
                future.set_exception(Error(self._reason))
        self._open.clear()
        self._batches.clear()
        self._lender.close()
        if not self._stopping:
            self._listener.died(self._reason)


def _transmit(transport: asyncio.Transport, frame: bytes) -> None:
    if not transport.is_closing():
        transport.write(frame)
