"""What every transport passes a request through on its way to the engine: access, then admission."""

import collections
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from time import monotonic_ns
from typing import Any

from despina.base.errors import InvalidArgument, quote
from despina.base.gateway import Gateway
from despina.base.parameters import is_reserved
from despina.base.records import Request, Response
from despina.frontends.access import Access, Headers
from despina.frontends.settings import LimitSettings

access_log = logging.getLogger("despina.access")

HEAVY = 512 << 10
"""Bytes of text that take about a millisecond to read or write. More than that is done off the loop."""


class AdmissionController:
    def __init__(self, gateway: Gateway, access: Access, limits: LimitSettings, *, log_access: bool) -> None:
        """`limits` are this process's share."""
        self.gateway = gateway
        self.access = access
        self.limits = limits
        self.log_access = log_access
        self.requests = self.bytes = 0
        self.refused: collections.Counter[tuple[str, str]] = collections.Counter()
        """By protocol and reason, since they were last reported."""
        self.threads = ThreadPoolExecutor(2, "codec")
        self._max_requests, self._max_bytes = limits.max_pending_requests, limits.max_pending_bytes

    def admit(self, wire: str, size: int) -> str:
        """Count a request in, or say why not. Whoever gets an empty string must call `release`."""
        if self.requests >= self._max_requests:
            return self.overloaded(wire, "requests")
        # A request that is alone always fits, or one past the budget could never be served.
        if self.bytes + size > self._max_bytes and self.bytes:
            return self.overloaded(wire, "bytes")
        self.requests += 1
        self.bytes += size
        return ""

    def release(self, size: int) -> None:
        self.requests -= 1
        self.bytes -= size

    def has_room(self, size: int) -> bool:
        return self.bytes + size <= self._max_bytes or not self.bytes

    def take_bytes(self, size: int, held: int = 0) -> bool:
        """Count part of a request that is still arriving, of which `held` bytes are counted already."""
        if self.bytes + size > self._max_bytes and self.bytes > held:
            return False
        self.bytes += size
        return True

    def add_bytes(self, size: int) -> None:
        """Count an answer that waits for its client to read it. It is made already, so it cannot be refused."""
        self.bytes += size

    def give_bytes(self, size: int) -> None:
        self.bytes -= size

    def overloaded(self, wire: str, what: str) -> str:
        self.refused[wire, "overload"] += 1
        return f"the server is overloaded: it is at its limit of --max-pending-{what}; try again later"

    def crowded(self) -> str:
        self.refused["http", "connections"] += 1
        return "the server is overloaded: it is at its limit of --max-connections; try again later"

    def record(self, started: int, request_id: str, **fields: Any) -> None:
        """One line of the access log."""
        fields["duration_ms"] = round((monotonic_ns() - started) / 1e6, 3) if started else 0
        access_log.info("request", extra={"request_id": request_id, "fields": fields})


class Forwarder:
    """Picks the headers that become a request's parameters."""

    def __init__(self, pattern: str, access: Access) -> None:
        flags = re.NOFLAG if pattern.startswith("(?-i)") else re.IGNORECASE
        self._pattern = re.compile(pattern.removeprefix("(?-i)"), flags) if pattern else None
        self._secret = access.secret_headers
        self.active = self._pattern is not None

    def parameters(self, headers: Headers) -> dict[str, str]:
        """The names in `headers` are as the client wrote them."""
        chosen = {}
        for name, value in headers.items() if self._pattern is not None else ():
            key = name.decode("latin-1")
            if self._pattern is not None and self._pattern.search(key) and name.lower() not in self._secret:
                if is_reserved(key.lower()):
                    raise InvalidArgument(f"header {quote(key)} cannot be forwarded: that parameter is reserved")
                chosen[key] = value.decode(errors="replace")
        return chosen


def add_parameters(request: Request, forwarded: dict[str, str]) -> None:
    """A header wins: a proxy may have set it to say who the caller is."""
    request.parameters = {**request.parameters, **forwarded}


def text_weight(response: Response, *, numbers: bool) -> int:
    """Roughly the bytes of text that writing a response takes. `numbers` says whether those are written as text."""
    weight = 0
    for tensor in response.outputs.values():
        if numbers or tensor.dtype.hasobject:
            weight += tensor.size * 20
    return weight
