"""The gRPC service, written against no transport."""

import asyncio
import collections
import functools
from collections.abc import AsyncIterator, Callable, Collection
from time import monotonic_ns
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from despina.builtin.grpc import standard
from despina.builtin.grpc.calls import Caller, status_of
from despina.builtin.grpc.control_messages import Parsed, parse_control
from despina.builtin.grpc.inference import NO_MESSAGE, Infer, StreamInfer
from despina.builtin.grpc.interface import (
    Budget,
    Buffer,
    Handler,
    Metadata,
    Method,
    Refusal,
    Status,
    Stream,
)
from despina.plugins.access import PUBLIC
from despina.plugins.endpoints import GrpcMethod
from despina.plugins.errors import InvalidArgument, Unavailable, quote
from despina.plugins.gateway import ServerLive
from despina.plugins.inference import SMALL, Forwarder
from despina.plugins.ports import Claim, GrpcSettings, Holder, PortContext
from despina.plugins.schema import SERVICE, message_class
from despina.plugins.tasks import offload

INFER = f"/{SERVICE.full_name}/ModelInfer"


class _Procedure(NamedTuple):
    """A method that is not inference."""

    takes: Any
    """The class of its request message."""
    answer: Callable[[Any], AsyncIterator[Any]]
    counted: bool
    """Whether admission limits apply. Probes are exempt."""
    many: bool = False
    """Whether it takes any number of messages."""
    with_files: bool = False
    """Whether `answer` takes the whole of `Parsed`, and not only its message."""


class GrpcService:
    """Every gRPC method of the server. A transport asks it for a `method`, and sets `stopping` at shutdown."""

    def __init__(self, context: PortContext, settings: GrpcSettings) -> None:
        self._admission = admission = context.admission
        self.budget: Budget = admission
        self.credentials: Collection[bytes] = admission.access.credentials("grpc")
        self.stopping = asyncio.Event()
        self._forwarder = Forwarder(settings.grpc_header_forward_pattern, admission.access)
        self._methods: dict[str, tuple[str, Callable[[Caller, Stream], Handler]]] = {
            INFER: ("inference", Infer),
            f"/{SERVICE.full_name}/ModelStreamInfer": ("inference", StreamInfer),
        }
        live = _Procedure(message_class("ServerLiveRequest"), self._server_live, False)
        self._add(f"/{SERVICE.full_name}/ServerLive", "health", live)
        for endpoint in context.endpoints:
            if (method := endpoint.grpc) is not None:
                answer = functools.partial(self._control_call, method)
                procedure = _Procedure(
                    message_class(f"{method.name}Request"), answer, endpoint.group != "health", with_files=True
                )
                self._add(f"/{SERVICE.full_name}/{method.name}", endpoint.group, procedure)
        check = functools.partial(standard.check_health, admission.gateway)
        watch = functools.partial(standard.watch_health, admission.gateway, self.stopping)
        self._add(f"/{standard.HEALTH}/Check", "health", _Procedure(standard.HealthRequest, check, False))
        self._add(f"/{standard.HEALTH}/Watch", "health", _Procedure(standard.HealthRequest, watch, False))
        listing = _Procedure(standard.ListRequest, functools.partial(standard.list_health, admission.gateway), False)
        self._add(f"/{standard.HEALTH}/List", "health", listing)
        for service in standard.REFLECTION:
            reflection = _Procedure(standard.ReflectionRequest, standard.reflect, True, many=True)
            self._add(f"/{service}/ServerReflectionInfo", "metadata", reflection)

    async def _server_live(self, message: Any) -> AsyncIterator[Any]:
        yield message_class("ServerLiveResponse")(live=await self._admission.gateway.call(ServerLive()))

    async def _control_call(self, method: GrpcMethod, parsed: Parsed) -> AsyncIterator[Any]:
        result = await self._admission.gateway.call(parsed.with_files(method.read(parsed.message)))
        yield message_class(f"{method.name}Response")(**method.write(result))

    def _add(self, path: str, group: str, procedure: _Procedure) -> None:
        self._methods[path] = (group, functools.partial(_ControlCall, procedure))

    def method(self, path: bytes, credentials: Metadata) -> Method:
        name = path.decode("latin-1")
        group, start = self._methods.get(name, (PUBLIC, _unknown))
        return Caller(self._admission, self._forwarder, name, group, credentials, start)


def _unknown(caller: Caller, stream: Stream) -> Handler:
    raise Refusal(Status.UNIMPLEMENTED, f"there is no method {quote(caller.name, 200)}")


class _ControlCall(Holder):
    """A call of any method but inference. It has a task, which takes its messages in turn."""

    def __init__(self, procedure: _Procedure, caller: Caller, stream: Stream) -> None:
        self._procedure = procedure
        self._caller = caller
        self._stream = stream
        self._messages: collections.deque[Buffer | None] = collections.deque()
        self._changed = asyncio.Event()
        self._congested = False
        self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        started, status, text = monotonic_ns(), Status.OK, ""
        try:
            if self._procedure.many:
                while (data := await self._next()) is not None:
                    await self._answer(data)
            else:
                await self._answer(await self._only())
        except Exception as error:
            status, text = status_of(error)
        self._stream.finish(status, text)
        self._caller.record(self._stream, started, "", status)

    async def _only(self) -> Buffer:
        if (data := await self._next()) is None:
            raise Refusal(Status.UNIMPLEMENTED, NO_MESSAGE)
        # While it waits for the end of the request, the message counts like one that is still arriving.
        admission = self._caller.admission
        if self._procedure.counted and not admission.hold(self, len(data)):
            raise Refusal(Status.UNAVAILABLE, admission.overloaded("grpc"))
        try:
            if await self._next() is not None:
                raise Refusal(Status.UNIMPLEMENTED, f"{self._caller.name} takes one message")
        finally:
            admission.release(self)
        return data

    async def _next(self) -> Buffer | None:
        while self._congested or not self._messages:
            self._changed.clear()
            self._stream.hold(self._congested)
            if self._congested or not self._messages:
                await self._changed.wait()
        return self._messages.popleft()

    async def _answer(self, data: Buffer) -> None:
        admission, procedure = self._caller.admission, self._procedure
        self._caller.check(self._stream)
        if procedure.counted and (overload := admission.admit("grpc", self, len(data))):
            raise Unavailable(overload)
        try:
            parsed = await self._parse(data)
            async for answer in procedure.answer(parsed if procedure.with_files else parsed.message):
                self._stream.send(answer.SerializeToString())
        except DecodeError:
            raise InvalidArgument(f"the message is not a {procedure.takes.DESCRIPTOR.name}") from None
        finally:
            admission.release(self)

    async def _parse(self, data: Buffer) -> Parsed:
        if len(data) <= SMALL:
            return parse_control(self._procedure.takes, data)
        charge = self._caller.admission.charge("grpc", self) if self._procedure.counted else None
        return await offload(len(data), parse_control, self._procedure.takes, data, charge=charge)

    def message(self, data: Buffer) -> None:
        self._messages.append(data)
        self._changed.set()
        self._stream.hold(True)

    def half_closed(self) -> None:
        self._messages.append(None)
        self._changed.set()

    def congested(self, congested: bool) -> None:
        self._congested = congested
        self._changed.set()

    def claim(self) -> Claim:
        arriving = self not in self._caller.admission.admitted
        return self._stream.claim()._replace(model=self._caller.name, progress=0 if arriving else None)

    def drop(self, message: str) -> None:
        self._stream.finish(Status.UNAVAILABLE, message)
        self.cancelled()

    def cancelled(self) -> None:
        self._task.cancel()
