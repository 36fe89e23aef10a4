"""Bounds the time and the memory of the requests that are decoded on the event loop."""

from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from despina.base.errors import Unavailable
from despina.base.records import Request
from despina.base.tensors import STRING_COST
from despina.frontends.net.admission import AdmissionController
from despina.protocol.plan import ResponsePlan

Decoded = tuple[Request, ResponsePlan]

_SLOW = 200_000  # Nanoseconds.
_BURST = 40_000_000
_REST = 4  # Slow requests may take one part in this many of the loop's time.


class Pace:
    """No one light request stalls the loop, but one turn can bring thousands, the more so if they are compressed.

    So after several that were slow to decode, the next must go to a thread. Each protocol has one `Pace`.
    """

    def __init__(self, protocol: str) -> None:
        self._protocol = protocol
        self._rest_until = 0

    def decode(
        self, admission: AdmissionController, holder: object, decode: Callable[..., Decoded], *arguments: Any
    ) -> Decoded | None:
        """Call `decode`, and charge an admitted `holder` for what it has built. None means to use a thread instead."""
        started = monotonic_ns()
        if started < self._rest_until:
            return None
        try:
            decoded = decode(*arguments)
        finally:
            if (spent := monotonic_ns() - started) > _SLOW:
                self._rest_until = max(self._rest_until, started - _BURST) + _REST * spent
        size = 0
        for tensor in decoded[0].inputs.values():
            size += tensor.size * STRING_COST if tensor.dtype.hasobject else tensor.nbytes
        if size > admission.held.get(holder, size) and not admission.hold(holder, size):
            raise Unavailable(admission.overloaded(self._protocol))
        return decoded
