"""What a gRPC transport and the service ask of each other. All of it happens on the event loop.

A transport owns framing, compression, deadlines and flow control. The service sees whole, uncompressed messages.
"""

import enum
from collections.abc import Collection, Sequence
from typing import Protocol

from despina.plugins.inference import Buffer as Buffer
from despina.plugins.ports import Claim

Message = bytes | list[Buffer]
"""An outgoing message. A large one comes in parts, so that its tensors need not be copied to join them."""

Metadata = Sequence[tuple[bytes, bytes]]
"""Lower-case names and their values, without the pseudo-headers and `grpc-timeout`."""

PROBE_SIZE = 1 << 10


class Status(enum.IntEnum):
    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class Refusal(Exception):
    """Ends a call before it has begun."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message


class Stream(Protocol):
    """One call, on the transport's side. Once it has ended, for any reason, every method does nothing.

    The service may call these from inside a `Handler` method.
    """

    def header(self, name: bytes) -> bytes:
        """The call's last value for a name of text metadata, or nothing. It still works once the call has ended."""

    def metadata(self) -> Metadata:
        """All of it, which is slow. Ask only from `Method.open`, and let what it raises pass."""

    def reply(self, message: Message) -> None:
        """Send the only message, and end the call with OK."""

    def send(self, message: Message) -> None: ...

    def finish(self, status: Status, message: str = "") -> None:
        """End the call, after the messages already sent."""

    def hold(self, held: bool) -> None:
        """Deliver no more messages for now, and let flow control slow the client; or go on."""

    def claim(self) -> Claim:
        """The call's connection and client, for the sharing of the server's limits."""

    def unsent(self) -> int:
        """The bytes of the messages that wait for the client."""

    def pauses_model(self) -> None:
        """A model waits until the call is no longer congested, so the call is to be dropped if its client stalls."""


class Handler(Protocol):
    """One call, on the service's side. No method raises, and none is called once the call has ended."""

    def message(self, data: Buffer) -> None:
        """The service keeps `data`, so the transport must never write to it again."""

    def half_closed(self) -> None:
        """The client has sent its last message."""

    def congested(self, congested: bool) -> None:
        """Sent messages are piling up in the transport, or have drained."""

    def cancelled(self) -> None:
        """The call ended without `reply` or `finish`: a reset, a deadline, a bad message or a lost connection."""


class Method(Protocol):
    """A method, as called with certain credentials. A transport may keep it for every call that has the same."""

    probe: bool
    """Whether it is a health probe. Those need no key, so a transport should take only `PROBE_SIZE` bytes for one."""

    def open(self, stream: Stream) -> Handler:
        """Begin a call, or raise `Refusal`."""


class Budget(Protocol):
    """A transport counts large incomplete messages, and answers that wait. `AdmissionController` describes these."""

    def hold(self, holder: object, size: int, force: bool = False) -> bool:
        """If there is no room, end the call with UNAVAILABLE and the message of `overloaded("grpc")`."""

    def could_hold(self, holder: object, size: int) -> bool: ...

    def overloaded(self, protocol: str) -> str: ...


class Service(Protocol):
    budget: Budget
    credentials: Collection[bytes]
    """The names of the metadata that decides whether a call is allowed."""

    def method(self, path: bytes, credentials: Metadata) -> Method:
        """Never raises: an unknown path gives a method that refuses."""
