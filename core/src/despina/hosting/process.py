"""Hosts an instance in a worker process. This is the server's end, and `worker.py` is the other."""

import asyncio
import collections
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable
from typing import Any

from despina.backend.rows import RowFinding
from despina.base.errors import Error
from despina.base.gateway import Gateway
from despina.base.records import Request, Response
from despina.base.timers import Timer
from despina.hosting.child import LINGER, Connection, OnExit
from despina.hosting.host import Host, Listener
from despina.hosting.runner import Described, InstanceSpec, Started, Times
from despina.ipc import columns
from despina.ipc.channel import DeviceExporter, LoopChannel
from despina.ipc.gateway import GatewayServer
from despina.ipc.logs import accept_logs
from despina.ipc.previews import Forms, PreviewedOutputs

log = logging.getLogger("despina")

# Bytes of tensors after which no more requests are sent ahead.
_AHEAD_BYTES = 64 << 10


class ProcessHost(Host):
    """Owns one instance's connection to a worker, and knows by ticket each request that the worker holds for it.

    The instance's main thread takes what is sent on `_work`, in order. What cannot wait for a batch goes on `_control`.
    """

    queues = True

    def __init__(
        self,
        name: str,
        listener: Listener,
        gateway: Gateway,
        connect: Callable[[str, OnExit], Connection],
        exporter: DeviceExporter | None,
    ) -> None:
        """`connect` gets the `exporter`'s importer. Without an exporter, device tensors go through host memory."""
        self._name = name
        self._listener = listener
        self._exporter = exporter
        self._connection = connect("" if exporter is None else exporter.importer, self._exited)
        self.pid = self._connection.pid
        self._log_level = log.level
        self._takes_device_tensors = False
        self._tickets = itertools.count(1)
        self._open: dict[int, Request] = {}
        self._batches: collections.deque[list[Request]] = collections.deque()
        self._released_previews: list[int] = []
        self._ending = self._killed_for = ""
        self._hung_up = self._stopping = False
        self._gone = asyncio.Event()
        self._linger = Timer(self._lingered)
        self._codec = self._connection.codec
        self._work = LoopChannel(self._codec, self._disconnected)
        self._control = self._work.twin()
        self._work.on_packed("done", self._on_done)
        self._work.on("done_in_columns", self._on_done_in_columns)
        self._work.on_packed("streamed", self._on_streamed)
        self._work.on("reschedule", self._on_reschedule)
        self._work.on("previews", self._on_previews)
        accept_logs(self._work)
        GatewayServer(self._control, gateway, parents=self._open)
        if exporter is not None:
            self._codec.devices = exporter
            exporter.attach(self._control)
        self._connected = asyncio.create_task(self._connect())

    async def _connect(self) -> None:
        await self._control.connect(self._connection.control)
        await self._work.connect(self._connection.work)

    async def _call(self, channel: LoopChannel, kind: str, *fields: Any) -> Any:
        await asyncio.shield(self._connected)
        return await channel.call(kind, *fields)

    async def describe(self, spec: InstanceSpec) -> Described:
        return Described(*await self._call(self._work, "describe", dataclasses.asdict(spec)))

    async def start(self, spec: InstanceSpec) -> Started:
        started = Started(*await self._call(self._work, "start", dataclasses.asdict(spec)))
        self._takes_device_tensors = started.takes_device_tensors
        return started

    async def probe_rows(self) -> RowFinding | None:
        fields = await self._call(self._work, "probe_rows")
        return None if fields is None else RowFinding(**fields)

    async def ready(self) -> bool:
        return bool(await self._call(self._control, "ready"))

    def execute(self, batch: list[Request]) -> None:
        if log.level != self._log_level:
            self._follow_log_level()
        if len(batch) > 1 and (in_columns := columns.pack_requests(batch)) is not None:
            tickets = list(map(self._register, batch))
            self._batches.append(batch)
            self._work.write([("batch_in_columns", tickets, in_columns)])
            return
        body, packed = bytearray(), []
        for request in batch:
            packed.append(self._pack(request, body))
        self._batches.append(batch)
        self._work.write([("batch", packed, False)], body)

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
            self._work.write([("batch", packed, True)], body)

    def _follow_log_level(self) -> None:
        self._log_level = log.level
        self._work.send("log_level", log.getEffectiveLevel())

    def _pack(self, request: Request, body: bytearray) -> tuple[int, list[Any]]:
        packed = self._codec.pack_request(request, body, self._takes_device_tensors)
        return self._register(request), packed

    def _register(self, request: Request) -> int:
        """Note that the worker holds the request, and return its ticket. A rescheduled one keeps its first."""
        ticket = request.ticket = request.ticket or next(self._tickets)
        self._open[ticket] = request
        return ticket

    def cancel(self, request: Request) -> None:
        ended = request.owner is None
        if ended:
            self._open.pop(request.ticket, None)
        self._control.send("withdraw", request.ticket, ended)

    def confirm(self, request: Request, cost: int) -> None:
        self._control.send("confirm", request.ticket, cost)

    def kill(self, reason: str) -> None:
        self._killed_for = self._killed_for or reason
        self._connection.kill()

    async def stop(self, timeout: float) -> None:
        self._stopping = True
        try:
            if not self._gone.is_set():
                await asyncio.wait_for(self._call(self._work, "close"), timeout)
        except asyncio.TimeoutError:
            log.warning("instance '%s' did not close in time; killing its worker", self._name)
            self._connection.kill()
        except Error as error:
            log.error("instance '%s' failed to close: %s", self._name, error)
            self._connection.release()
        except asyncio.CancelledError:
            self._connection.kill()
            raise
        else:
            self._connection.release()
        await self._gone.wait()

    def _on_done(self, body: bytearray, answers: list[Any], times: Times) -> None:
        responses: list[Response | None] = []
        for request in self._batches.popleft():
            answer = answers[len(responses)]
            responses.append(answer and self._codec.unpack_response(answer, body))
            if answer or request.answered:
                self._open.pop(request.ticket, None)
        self._listener.batch_done(responses, times)

    def _on_done_in_columns(self, packed: list[Any], times: Times) -> None:
        batch = self._batches.popleft()
        for request in batch:
            self._open.pop(request.ticket, None)
        self._listener.batch_done(columns.unpack_responses(packed, len(batch)), times)

    def _on_streamed(self, body: bytearray, ticket: int, packed: list[Any]) -> None:
        response = self._codec.unpack_response(packed, body)
        if (request := self._open.get(ticket)) is not None:
            if response.final:
                request.answered = True
                del self._open[ticket]
            self._listener.responded(request, response)

    def _on_reschedule(self, ticket: int) -> None:
        if (request := self._open.get(ticket)) is not None:
            self._listener.rescheduled(request)

    def _on_previews(self, previews: list[tuple[int, int, Forms]]) -> None:
        for ticket, key, forms in previews:
            release = functools.partial(self._release_preview, key)
            if (request := self._open.get(ticket)) is None or request.owner is None:
                release()
            else:
                request.on_preview(PreviewedOutputs(request, forms, self.pid, release))

    def _release_preview(self, key: int) -> None:
        """Those of one turn of the loop share a message."""
        if not self._released_previews:
            asyncio.get_running_loop().call_soon(self._send_released_previews)
        self._released_previews.append(key)

    def _send_released_previews(self) -> None:
        keys, self._released_previews = self._released_previews, []
        self._control.send("release_previews", keys)

    # A worker has gone once its process has ended and its last frame has been read.

    def _disconnected(self, fault: Exception | None) -> None:
        self._hung_up = True
        if fault is not None:
            self.kill(f"broke the worker protocol ({type(fault).__name__}: {fault}) and was killed")
        if self._ending:
            self._finish()
        else:
            self._linger.start(LINGER)

    def _exited(self, ending: str) -> None:
        self._ending = ending
        if self._hung_up:
            self._finish()
        else:
            self._linger.start(LINGER)

    def _lingered(self) -> None:
        """Only one of the process and its socket has ended, and the other has not followed in time."""
        if self._ending:
            self._finish()
        else:
            self.kill("closed its connection and was killed")

    def _finish(self) -> None:
        if self._gone.is_set():
            return
        self._gone.set()
        self._linger.cancel()
        reason = f"the worker of instance '{self._name}' {self._killed_for or self._ending}"
        for channel in (self._control, self._work):
            channel.close(Error(reason))
        self._open.clear()
        self._batches.clear()
        if self._exporter is not None:
            self._exporter.close()
        if not self._stopping:
            self._listener.died(reason)
