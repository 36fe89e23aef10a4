"""Counts against --max-pending-bytes the input that is not yet part of any request, such as unfinished headers."""

from despina.frontends.net.admission import AdmissionController
from despina.frontends.net.port import PortConnection, address_of
from despina.frontends.net.shares import Claim, Holder

_FREE = 4 << 10  # The headers of an ordinary request, or of a probe.


class _Input(Holder):
    def __init__(self, connection: PortConnection) -> None:
        self._connection = connection

    def claim(self) -> Claim:
        connection = self._connection
        # Input that waits behind a request of the same connection waits for the server, and so cannot have stalled.
        progress = None if connection.activity().model else connection.unparsed()
        return Claim(connection.protocol, connection.transport, address_of(connection.transport), "", progress)

    def drop(self, message: str) -> None:
        self._connection.evict(message)


class UnparsedInput:
    """It looks at each connection in the sweep of timeouts, which adds nothing to a request's path."""

    def __init__(self, admission: AdmissionController) -> None:
        self._admission = admission
        self._inputs: dict[PortConnection, _Input] = {}

    def count(self, connection: PortConnection) -> None:
        if (size := connection.unparsed()) > _FREE:
            holder = self._inputs.setdefault(connection, _Input(connection))
            if not self._admission.hold(holder, size):
                holder.drop(self._admission.overloaded(connection.protocol))

    def release_finished(self) -> None:
        for connection in list(self._inputs):
            if connection.transport.is_closing() or connection.unparsed() <= _FREE:
                self._admission.release(self._inputs.pop(connection))
