"""What every gRPC call shares: its method as one client calls it, and the mapping of errors."""

from collections.abc import Callable
from typing import Any

from despina.builtin.grpc.interface import Handler, Metadata, Refusal, Status, Stream
from despina.plugins.access import Denied
from despina.plugins.errors import Code, Error, explained
from despina.plugins.inference import Forwarder
from despina.plugins.ports import AdmissionController

STATUS_OF = {
    Code.UNKNOWN: Status.UNKNOWN,
    Code.INTERNAL: Status.INTERNAL,
    Code.NOT_FOUND: Status.NOT_FOUND,
    Code.INVALID_ARG: Status.INVALID_ARGUMENT,
    Code.UNAVAILABLE: Status.UNAVAILABLE,
    Code.UNSUPPORTED: Status.UNIMPLEMENTED,
    Code.ALREADY_EXISTS: Status.ALREADY_EXISTS,
    Code.CANCELLED: Status.CANCELLED,
}
# Triton's clients expect UNAVAILABLE from its restriction flags.
_DENIALS = {
    "unauthenticated": Status.UNAUTHENTICATED,
    "forbidden": Status.PERMISSION_DENIED,
    "restricted": Status.UNAVAILABLE,
}
# Clients drop a call whose trailers pass 8 KiB, and escaping can triple a message.
_LONGEST_MESSAGE = 2400
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")


def status_of(exception: BaseException) -> tuple[Status, str]:
    if isinstance(exception, Refusal):
        return exception.status, exception.message
    error = explained(exception)
    text = error.message.encode(errors="replace")
    if len(text) > _LONGEST_MESSAGE and len(text) + 2 * len(text.translate(None, _UNESCAPED)) > 7000:
        # A traceback says most at its end.
        text = text[: _LONGEST_MESSAGE // 2] + b" [...] " + text[-_LONGEST_MESSAGE // 2 :]
    return STATUS_OF[error.code], text.decode(errors="ignore")


class Caller:
    """A method with one client's credentials. Access is judged once, and again when verdicts change."""

    def __init__(
        self,
        admission: AdmissionController,
        forwarder: Forwarder,
        name: str,
        group: str,
        credentials: Metadata,
        start: Callable[["Caller", Stream], Handler],
    ) -> None:
        self.admission = admission
        self.name = name
        self.probe = group == "health"
        self.forwards = forwarder.active
        self._credentials = dict(credentials)
        self._access = admission.access
        self._forwarder = forwarder
        self._group = group
        self._start = start
        self._generation = -1

    def open(self, stream: Stream) -> Handler:
        if self._generation != self._access.generation:
            self.check(stream)
        return self._start(self, stream)

    def check(self, stream: Stream) -> None:
        generation = self._access.generation
        if self._generation == generation:
            return
        try:
            self._access.check("grpc", self._group, self._credentials)
        except Denied as denied:
            self.admission.refused["grpc", "access"] += 1
            self.record(stream, 0, "", _DENIALS[denied.reason])
            raise Refusal(_DENIALS[denied.reason], denied.message) from None
        self._generation = generation

    def forwarded(self, stream: Stream) -> dict[str, str]:
        """The metadata that becomes parameters. Ask while the call is being opened."""
        try:
            return self._forwarder.parameters(dict(stream.metadata()))
        except Error as error:
            raise Refusal(*status_of(error)) from None

    def record(self, stream: Stream, started: int, request_id: str, status: Status, **fields: Any) -> None:
        if self.admission.log_access:
            request_id = request_id or stream.header(b"x-request-id").decode("latin-1")
            self.admission.record(started, request_id, protocol="grpc", method=self.name, status=status.name, **fields)
