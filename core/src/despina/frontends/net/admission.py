"""The limits on what a process holds for its clients: requests, and their bytes."""

import collections
import logging
from concurrent.futures import ThreadPoolExecutor
from time import monotonic_ns
from typing import Any

from despina.base.gateway import Gateway
from despina.frontends.net.access import Access
from despina.frontends.settings import LimitSettings

access_log = logging.getLogger("despina.access")

_OVERLOADED = "the server is overloaded: it is at its limit of --max-{}; try again later"


class AdmissionController:
    """Counts what the ports of one process hold against --max-pending-requests and --max-pending-bytes.

    Every byte belongs to a holder, which is any hashable object that its port has anyway: a connection, a call or a
    buffer. `held` has each holder's bytes, so no caller keeps a count of its own. A holder that is alone always fits,
    or a request larger than the limit could never be served.

    It also carries what else the ports share: the gateway, the access checks, and threads for slow encoding.
    """

    def __init__(self, gateway: Gateway, access: Access, limits: LimitSettings, *, log_access: bool) -> None:
        """`limits` are this process's share."""
        self.gateway = gateway
        self.access = access
        self.limits = limits
        self.log_access = log_access
        self.admitted: set[object] = set()
        """The holders that are requests."""
        self.held: dict[object, int] = {}
        self.bytes = 0
        """The sum of `held`."""
        self.refused: collections.Counter[tuple[str, str]] = collections.Counter()
        """By protocol and reason, since they were last reported."""
        self.threads = ThreadPoolExecutor(2, "codec")
        self._max_requests, self._max_bytes = limits.max_pending_requests, limits.max_pending_bytes

    def admit(self, protocol: str, holder: object, size: int) -> str:
        """Count in a whole request, whose holder has nothing yet. Returns why not, or else `release` must follow."""
        if len(self.admitted) >= self._max_requests:
            return self.overloaded(protocol, "pending-requests")
        if self.bytes + size > self._max_bytes and self.bytes:
            return self.overloaded(protocol)
        self.admitted.add(holder)
        self.held[holder] = size
        self.bytes += size
        return ""

    def hold(self, holder: object, size: int, force: bool = False) -> bool:
        """Set a holder's bytes to `size`. False means that there is no room, and that nothing has changed.

        `force` is for an answer that waits for its client: it exists already, so it cannot be refused.
        """
        others = self.bytes - self.held.get(holder, 0)
        total = others + size
        if total > self._max_bytes and total > self.bytes and others and not force:
            return False
        self.bytes = total
        if size:
            self.held[holder] = size
        else:
            self.held.pop(holder, None)
        return True

    def release(self, holder: object) -> None:
        """Forget a holder, if it is known."""
        self.admitted.discard(holder)
        self.bytes -= self.held.pop(holder, 0)

    def overloaded(self, protocol: str, limit: str = "pending-bytes") -> str:
        """Count a refusal for the flag `--max-LIMIT`, and return its message."""
        self.refused[protocol, "connections" if limit == "connections" else "overload"] += 1
        return _OVERLOADED.format(limit)

    def record(self, started: int, request_id: str, **fields: Any) -> None:
        """One line of the access log."""
        fields["duration_ms"] = round((monotonic_ns() - started) / 1e6, 3) if started else 0
        access_log.info("request", extra={"request_id": request_id, "fields": fields})
