"""Decides who gets room when a limit is nearly reached, and who is dropped to make it.

The last eighth of each limit is a reserve. Until only that is left, everyone gets in. Then:

1. Clients that have stalled are dropped, the largest first, if together they hold as much as the reserve.
2. A heavy user is refused. `Shares.heavier` says who is heavy.
3. A light user gets the reserve. When that is used up, the heaviest user's newest requests are dropped for it.

Answers that exist already cannot be refused, and neither can a request that is alone, so the bytes may pass their
limit. Light users then still get one reserve's worth, as an overdraft.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator

from despina.frontends.net.shares import Claim, Holder, Shares

SLOW_SECS = 2.0
"""Bytes that have waited this long for their client are slow. If it has made no progress as long, they are stalled."""
PAUSE_SECS = 5.0
"""How long a stalled client may keep a model waiting, and longer by the time to read half its window at `_SLOWEST`."""
_SLOWEST = 256 << 10  # Bytes a second. gRPC clients ask for more only when they have read about half of their window.
_LARGEST_WINDOW = 32 << 20
_PROGRESS = 16 << 10  # Fewer bytes than this are no progress.


def reserve_of(limit: int) -> int:
    return limit // 8


class SlowClients:
    """Watches the bytes that wait for a client to send or to read."""

    def __init__(self) -> None:
        self._marks: dict[Holder, tuple[float, float, int]] = {}
        """When each was first seen, and the time and count of its last progress."""
        self.slow: set[Holder] = set()
        self.stalled: set[Holder] = set()

    def look_at(self, holder: Holder, now: float) -> bool:
        """Note its progress. Returns whether it has kept a model waiting for too long."""
        if (claim := holder.claim()).progress is None:
            self.forget(holder)
            return False
        first, moved, count = self._marks.get(holder, (now, now, claim.progress))
        if abs(claim.progress - count) >= _PROGRESS:
            moved, count = now, claim.progress
        self._marks[holder] = first, moved, count
        if now - first >= SLOW_SECS:
            self.slow.add(holder)
        if now - moved >= SLOW_SECS:
            self.stalled.add(holder)
        else:
            self.stalled.discard(holder)
        return claim.pauses_model and now - moved >= PAUSE_SECS + min(claim.window, _LARGEST_WINDOW) / 2 / _SLOWEST

    def clear(self) -> None:
        self._marks.clear()
        self.slow.clear()
        self.stalled.clear()

    def forget(self, holder: object) -> None:
        self._marks.pop(holder, None)  # type: ignore[call-overload]
        self.slow.discard(holder)
        self.stalled.discard(holder)


class Arbiter:
    """Applies the rules above. The `AdmissionController` makes one when room gets short, and tells it every change.

    A dropped holder leaves these books at once, though its memory is free only when it is released.
    """

    def __init__(
        self, max_requests: int, max_bytes: int, clients: SlowClients, drop: Callable[[Holder, str], None]
    ) -> None:
        """`drop` gets a holder and the limit that it gives way to, and must call `remove`."""
        self._max_requests, self._max_bytes = max_requests, max_bytes
        self._reserve = reserve_of(max_bytes)
        self._clients = clients
        self._drop = drop
        self._requests, self._bytes = Shares(), Shares()
        self._overdraft = Shares()
        self._stalled: list[Holder] = []
        """Those that may be dropped, the largest last."""

    def _users(self, holder: object) -> tuple[Hashable, str]:
        claim = holder.claim() if isinstance(holder, Holder) else Claim("", holder)
        # A client's slow transfers count as one connection, or it could spread them too thin to be heavy.
        return (claim.address, "") if holder in self._clients.slow else (claim.connection, claim.model)

    def record(self, holder: object, size: int, is_request: bool) -> None:
        connection, model = self._users(holder)
        self._bytes.set(holder, connection, model, size)
        if is_request:
            self._requests.set(holder, connection, model, 1)

    def remove(self, holder: object) -> None:
        self._requests.remove(holder)
        self._bytes.remove(holder)
        self._overdraft.remove(holder)

    def grant_request(self, holder: object) -> bool:
        """Whether a holder may be a request, or may stay one now that its model is known."""
        total = self._requests.total - self._requests.amount(holder) + 1
        if total <= self._max_requests - reserve_of(self._max_requests):
            return True
        heavier = self._requests.heavier(holder, *self._users(holder), 1)
        if heavier is None:
            return False
        return self._take(self._requests, heavier, total - self._max_requests, "pending-requests")

    def grant_bytes(self, holder: object, size: int, *, trial: bool = False) -> bool:
        """Whether a holder may grow to `size`. A `trial` only says whether that is likely, and drops nobody."""
        if self._is_easy(holder, size):
            return True
        if self._stalled:
            if trial:
                return True
            self.drop_stalled(holder, size)
            if self._is_easy(holder, size):
                return True
        heavier = self._bytes.heavier(holder, *self._users(holder), size)
        if heavier is None or trial:
            return heavier is not None
        growth = size - self._bytes.amount(holder)
        excess = self._bytes.total + growth - self._max_bytes
        if excess <= 0:
            return True
        if excess > growth and self._overdraft.total + growth <= self._reserve:
            self._overdraft.set(holder, None, "", self._overdraft.amount(holder) + growth)
            return True
        return self._take(self._bytes, heavier, min(excess, growth), "pending-bytes")

    def _is_easy(self, holder: object, size: int) -> bool:
        """A holder that is nearly alone always fits, or a request larger than the limit could never be served."""
        others = self._bytes.total - self._bytes.amount(holder)
        return others + size <= self._max_bytes - self._reserve or others <= self._reserve

    def _take(self, shares: Shares, heavier: Iterator[object], needed: int, limit: str) -> bool:
        """Drop enough holders to free that much, or none."""
        chosen = []
        while needed > 0:
            if (holder := next(heavier, None)) is None:
                return False
            if isinstance(holder, Holder):
                chosen.append(holder)
                needed -= shares.amount(holder)
        for holder in chosen:
            self._drop(holder, limit)
        return True

    def review_clients(self, seen: Iterable[object] = ()) -> None:
        """`SlowClients` has looked at these again."""
        for holder in self._clients.slow.intersection(seen):
            if size := self._bytes.amount(holder):
                self._bytes.set(holder, *self._users(holder), size)
        stalled = sorted(self._clients.stalled, key=self._bytes.amount)
        # The smallest are no cause of the shortage, as long as they fit the reserve together.
        spared = 0
        self._stalled = [
            holder for holder in stalled if (spared := spared + self._bytes.amount(holder)) > self._reserve
        ]

    def drop_stalled(self, asker: object = None, size: int = 0) -> None:
        """Until there is room for `asker` to hold `size`, or with no asker, until room is no longer short."""
        while self._stalled and not self._is_easy(asker, size):
            holder = self._stalled[-1]
            if asker is None and self._is_easy(holder, self._bytes.amount(holder)):
                return
            self._stalled.pop()
            if holder is not asker and holder in self._clients.stalled and self._bytes.amount(holder):
                self._drop(holder, "pending-bytes")
