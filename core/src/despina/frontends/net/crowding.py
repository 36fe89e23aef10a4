"""The limit on connections: what the limit on open files allows, and who makes room at the limit."""

import collections
import contextlib
import random
import resource
import socket

from despina.frontends.net.port import Activity, Connections, PortConnection, address_of

_MOST_RESERVED = 2048
_FOR_PROBES = 64
_SAMPLE = 2048  # Looking at more connections than this would stall the loop.
_QUICK = 256  # Looking at this many can be done for each new connection.
_FEW = 8  # A model that keeps no more connections busy than this is not worth dropping a request for.


def open_files() -> int:
    """The limit in force."""
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 2**31 if soft == resource.RLIM_INFINITY else soft


def connections_within(files: int) -> int:
    """The rest are kept for models, workers, logs and probes."""
    return files - min(files // 2, _MOST_RESERVED)


def spare_for_probes() -> int:
    """Connections past the limit that may each make one probe."""
    return min(_FOR_PROBES, open_files() // 8)


class Evictor:
    """Closes a connection of the client that has the most, so that a new one fits."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._next: list[tuple[PortConnection, Activity]] = []
        """Those that go next, last first. Choosing several at once spreads the cost of looking at all."""
        self._found_none = False

    def forget(self) -> None:
        """Time has passed, so the choice must be made again."""
        self._next, self._found_none = [], False

    def evict(self, message: str) -> bool:
        """Returns whether there was one to close. A request that is lost with it gets `message`."""
        return self._evict_next(message) or (self._choose() and self._evict_next(message))

    def _evict_next(self, message: str) -> bool:
        connections = self._connections
        while self._next:
            connection, activity = self._next.pop()
            if connection in connections.evicted:
                continue
            if connection in connections.arriving:
                connections.evicted.add(connection)
                with contextlib.suppress(OSError):
                    connections.arriving[connection].shutdown(socket.SHUT_RDWR)
                return True
            if connection in connections and connection.activity() == activity:
                connections.evicted.add(connection)
                connection.evict(message)
                return True
        return False

    def _choose(self) -> bool:
        connections = self._connections
        if self._found_none and len(connections) > _QUICK:
            return False
        candidates = [*(connections - connections.evicted), *(connections.arriving.keys() - connections.evicted)]
        clients: dict[str, list[tuple[PortConnection, Activity]]] = collections.defaultdict(list)
        for connection in random.sample(candidates, min(len(candidates), _SAMPLE)):
            if connection in connections:
                clients[address_of(connection.transport)].append((connection, connection.activity()))
                continue
            with contextlib.suppress(OSError):
                address = connections.arriving[connection].getpeername()[0]
                clients[address].append((connection, Activity(connection.opened, is_unused=True)))
        most = max(map(len, clients.values()), default=0)
        heavy = [each for owned in clients.values() if 2 * len(owned) > most for each in owned]
        self._next = _in_order_of_going(heavy)[: len(heavy) // 16 + 1][::-1]
        self._found_none = not self._next
        return bool(self._next)


def _in_order_of_going(candidates: list[tuple[PortConnection, Activity]]) -> list[tuple[PortConnection, Activity]]:
    """The longest idle first, unless the crowd is of one kind. Behind a proxy, all clients have the same address."""
    candidates.sort(key=lambda each: each[1].since)
    unused = [each for each in candidates if each[1].is_unused]
    if 2 * len(unused) > len(candidates):
        return unused
    idle = [each for each in candidates if not each[1].model]
    models = collections.Counter(activity.model for _, activity in candidates if activity.model)
    for model, count in models.most_common(1):
        if count > _FEW and count > 4 * len(idle):
            return [each for each in reversed(candidates) if each[1].model == model]
    return idle
