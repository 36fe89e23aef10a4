"""Who uses how much of a limit, and who must give way. These books are kept only while room is short."""

import abc
from collections.abc import Hashable, Iterator
from typing import NamedTuple


class Claim(NamedTuple):
    """On whose behalf a holder holds."""

    protocol: str
    connection: Hashable
    address: str = ""
    """The client's, without the port."""
    model: str = ""
    """Empty if it is not known yet, or if the model has done its part."""
    progress: int | None = None
    """For bytes that wait for their client to send or to read: a count of bytes that changes as the client does."""
    pauses_model: bool = False
    """Whether a model has been told to wait for this client."""
    window: int = 0
    """The bytes that the client may have taken in ahead of its reader, whose progress through them does not show."""


class Holder(abc.ABC):
    """A holder that can give way. Any other object may hold bytes too, but is its own user and is never dropped."""

    __slots__ = ()

    @abc.abstractmethod
    def claim(self) -> Claim:
        """Asked only when the server holds much, so it may be slow."""

    @abc.abstractmethod
    def drop(self, message: str) -> None:
        """End the request or the answer, with `message` as a 503 if possible. Release it once its memory is free."""


class _Users:
    """The holders of each model, or of each connection, with their amounts."""

    def __init__(self) -> None:
        self.holders: dict[Hashable, dict[object, int]] = {}
        self.totals: dict[Hashable, int] = {}
        self._heaviest: Hashable = None
        self._ceiling = 0
        """No total is above this."""

    def set(self, user: Hashable, holder: object, amount: int) -> None:
        holders = self.holders.setdefault(user, {})
        total = self.totals[user] = self.totals.get(user, 0) + amount - holders.get(holder, 0)
        holders[holder] = amount
        if total >= self._ceiling:
            self._heaviest, self._ceiling = user, total

    def remove(self, user: Hashable, holder: object) -> None:
        self.totals[user] -= self.holders[user].pop(holder)
        if not self.holders[user]:
            del self.holders[user], self.totals[user]

    def heaviest(self) -> tuple[int, dict[object, int]]:
        """Its total and its holders, oldest first. It is right to within an eighth, which spares most searches."""
        if self.totals.get(self._heaviest, 0) * 8 < self._ceiling * 7:
            self._heaviest = max(reversed(self.totals), key=self.totals.__getitem__, default=None)
            self._ceiling = self.totals.get(self._heaviest, 0)
        return self.totals.get(self._heaviest, 0), self.holders.get(self._heaviest, {})


class Shares:
    """The use of one limit, in requests or in bytes. Each holder counts towards a connection, and perhaps a model."""

    def __init__(self) -> None:
        self.total = 0
        self._entries: dict[object, tuple[Hashable, str, int]] = {}
        self._connections = _Users()
        self._models = _Users()

    def amount(self, holder: object) -> int:
        return self._entries[holder][2] if holder in self._entries else 0

    def set(self, holder: object, connection: Hashable, model: str, amount: int) -> None:
        if holder in self._entries and self._entries[holder][:2] != (connection, model):
            self.remove(holder)
        self.total += amount - self.amount(holder)
        self._entries[holder] = connection, model, amount
        self._connections.set(connection, holder, amount)
        if model:
            self._models.set(model, holder, amount)

    def remove(self, holder: object) -> None:
        if holder in self._entries:
            connection, model, amount = self._entries.pop(holder)
            self.total -= amount
            self._connections.remove(connection, holder)
            if model:
                self._models.remove(model, holder)

    def heavier(self, holder: object, connection: Hashable, model: str, amount: int) -> Iterator[object] | None:
        """The holders that give way to this one if it grows to `amount`, newest first. None if it is heavy itself.

        It is light if its model would have less than half as much as the heaviest model, or its connection less than
        half as much as the heaviest connection. A comparison counts only if that heaviest user is a cause of the
        shortage: where a model is called over thousands of connections, having a light connection is no merit.
        """
        top_model, of_model = self._models.heaviest()
        top_connection, of_connection = self._connections.heaviest()

        def is_light(users: _Users, user: Hashable, top: int) -> bool:
            weight = users.totals.get(user, 0) - users.holders.get(user, {}).get(holder, 0) + amount
            return 2 * weight < top and 2 * top >= max(top_model, top_connection)

        if is_light(self._models, model, top_model):
            return _newest_first(of_model, of_connection)
        if is_light(self._connections, connection, top_connection):
            return _newest_first(of_connection, of_model)
        return None


def _newest_first(holders: dict[object, int], also_heavy: dict[object, int]) -> Iterator[object]:
    """Those that belong to both heaviest users go first, which spares a light model's request on a busy connection."""
    yield from (holder for holder in reversed(holders) if holder in also_heavy)
    yield from (holder for holder in reversed(holders) if holder not in also_heavy)
