"""A `Gateway` across a channel: `RemoteGateway` in the caller's process, and `GatewayServer` in the engine's."""

import functools
import itertools
import logging
import operator
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, TypeVar

from despina.base.control import ControlCall, pack_call, unpack_call
from despina.base.errors import Error, InvalidArgument, as_error, error_for, explained
from despina.base.gateway import Gateway, Reply
from despina.base.records import DECOUPLED, Callback, Request, Response
from despina.base.tensors import DeviceTensor
from despina.ipc.channel import Channel
from despina.ipc.devices import DeviceImporter
from despina.ipc.frames import plain

log = logging.getLogger("despina")

R = TypeVar("R")

# The rare fields of a request that the engine reads and a model never sees, so `Codec` leaves them out.
_CALLER_FIELDS = ("announce", "paused", "shared_memory", "signature", "timed", "top_classes")
_ticket_of = operator.attrgetter("ticket")


class RemoteGateway(Gateway):
    """Leads to the `GatewayServer` at the other end of a channel, and owns the callbacks of the open requests.

    It may be used wherever its channel may: on the loop, or on any thread. Callbacks run where messages arrive.
    Closing the channel fails the open requests, and all later ones.
    """

    def __init__(self, channel: Channel, importer: DeviceImporter | None = None) -> None:
        self._channel = channel
        self._codec = channel.codec
        self._importer = importer
        self._tickets = itertools.count(1)
        self._callbacks: dict[int, Callback] = {}
        channel.on_packed("response", self._on_response)
        channel.on("decoupled", lambda ticket: self._callbacks[ticket](DECOUPLED))
        channel.on_close.append(self._fail_open_requests)

    def submit(self, request: Request, callback: Callback) -> None:
        if (closed := self._channel.closed) is not None:
            raise error_for(closed.code, closed.message)
        if DeviceTensor._ever and self._importer is not None:
            try:
                self._importer.stage([request.inputs])
            except Exception as error:
                callback(Response(error=Error(f"an input cannot leave its GPU: {as_error(error).message}")))
                return
        extra = None
        if request.announce or request.shared_memory or request.top_classes or request.signature:
            extra = plain({field: value for field in _CALLER_FIELDS if (value := getattr(request, field))})
        parents = list(map(_ticket_of, request.parents)) if request.parents else None
        request.ticket = ticket = next(self._tickets)
        self._callbacks[ticket] = callback
        try:
            self._channel.send_packed(
                self._codec.pack_request, request, "submit", ticket, request.wire, request.received, parents, extra
            )
        except TypeError as error:
            refusal = InvalidArgument(f"a request's parameters must be plain data: {error}")
            self._callbacks.pop(ticket)(Response(error=refusal))
        except Exception:
            del self._callbacks[ticket]
            raise
        request.inputs = {}

    def cancel(self, request: Request) -> None:
        if request.ticket in self._callbacks and not request.cancelled:
            request.cancelled = True
            self._channel.send("cancel", request.ticket)

    def pause(self, request: Request, paused: bool) -> None:
        if request.ticket in self._callbacks and request.paused != paused:
            request.paused = paused
            self._channel.send("pause", request.ticket, paused)

    def call(self, call: ControlCall[R]) -> Reply[R]:
        return self._channel.call("call", pack_call(call))

    def notify(self, call: ControlCall[None]) -> None:
        self._channel.send("notify", pack_call(call))

    def _fail_open_requests(self, error: Error) -> None:
        while self._callbacks:
            _deliver(self._callbacks.popitem()[1], Response(error=error_for(error.code, error.message)))

    def _on_response(self, body: bytearray, ticket: int, model: str, version: str, id: str, packed: list[Any]) -> None:
        response = self._codec.unpack_response(packed, body)
        response.model, response.version, response.id = model, version, id
        callback = self._callbacks.pop(ticket) if response.final else self._callbacks[ticket]
        if self._importer is not None and self._importer.active:
            # Even a response with no device tensor, so that they all stay in order.
            self._importer.later(functools.partial(_open_and_deliver, self._importer, callback, response))
            return
        # `_deliver`, inlined because every response passes here.
        try:
            callback(response)
        except Exception:
            log.exception("a response of model '%s' could not be delivered", model)


def _deliver(callback: Callback, response: Response) -> None:
    try:
        callback(response)
    except Exception:
        log.exception("a response of model '%s' could not be delivered", response.model)


def _open_and_deliver(importer: DeviceImporter, callback: Callback, response: Response) -> None:
    try:
        importer.open([response.outputs])
    except Error as error:
        response.outputs, response.error = {}, error
    _deliver(callback, response)


class GatewayServer:
    """Serves a gateway to the `RemoteGateway` at the other end of a channel, on the gateway's event loop."""

    def __init__(self, channel: Channel, gateway: Gateway, parents: Mapping[int, Request] = MappingProxyType({})):
        """`parents` has, by ticket, the requests on whose behalf the other end may make its own."""
        self._channel = channel
        self._codec = channel.codec
        self._gateway = gateway
        self._parents = parents
        self._open: dict[int, Request] = {}
        channel.on_packed("submit", self._on_submit)
        channel.on("cancel", self._on_cancel)
        channel.on("pause", self._on_pause)
        channel.on_call("call", lambda packed: gateway.call(unpack_call(packed)))
        channel.on("notify", lambda packed: gateway.notify(unpack_call(packed)))

    def cancel_all(self) -> None:
        """The other end has gone, so nobody waits for its requests."""
        for request in list(self._open.values()):
            self._gateway.pause(request, False)
            self._gateway.cancel(request)

    def _on_submit(
        self,
        body: bytearray,
        ticket: int,
        wire: str,
        received: int,
        parents: list[int] | None,
        extra: dict[str, Any] | None,
        packed: list[Any],
    ) -> None:
        request = self._open[ticket] = self._codec.unpack_request(packed, body)
        request.wire, request.received = wire, received
        if parents:
            request.parents = [self._parents[parent] for parent in parents if parent in self._parents]
        if extra:
            vars(request).update(extra)
        self._gateway.submit_or_refuse(request, functools.partial(self._respond, ticket))

    def _respond(self, ticket: int, response: Response) -> None:
        if response is DECOUPLED:
            self._channel.send("decoupled", ticket)
            return
        if response.final:
            del self._open[ticket]
        message = "response", ticket, response.model, response.version, response.id
        try:
            self._channel.send_packed(self._codec.pack_response, response, *message)
        except (Error, TypeError) as error:  # A device tensor that cannot be copied, or a parameter that is not data.
            failure = Response(final=response.final, error=explained(error))
            self._channel.send_packed(self._codec.pack_response, failure, *message)

    def _on_cancel(self, ticket: int) -> None:
        if ticket in self._open:
            self._gateway.cancel(self._open[ticket])

    def _on_pause(self, ticket: int, paused: bool) -> None:
        if ticket in self._open:
            self._gateway.pause(self._open[ticket], paused)
