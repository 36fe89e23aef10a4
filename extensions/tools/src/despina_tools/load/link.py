"""What the generator and its transports know of each other."""

import abc
import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol

from despina.plugins.tasks import Tasks
from despina_tools.client.endpoint import Endpoint
from despina_tools.client.wire import Parameters, Query


class Lane:
    """One simulated client: it has one request in flight at most, and perhaps an open sequence."""

    __slots__ = ("last", "position", "remaining", "script", "sequence", "start")

    def __init__(self) -> None:
        self.start = self.last = 0
        self.sequence: int | str = 0
        self.script = self.position = self.remaining = 0


class Listener(Protocol):
    def responded(self, lane: Lane) -> None:
        """One response of a stream has arrived."""

    def finished(self, lane: Lane, error: str) -> None: ...


class LoadLink(abc.ABC):
    """The connections to a server. Nothing here waits: every outcome goes to the listener, and never from `send`."""

    listener: Listener

    def __init__(self, endpoint: Endpoint, queries: Sequence[Query]) -> None:
        self.endpoint = endpoint
        self.queries = queries
        self._tls = endpoint.tls_context()
        self._tasks = Tasks()

    @abc.abstractmethod
    def send(self, lane: Lane, query: int, parameters: Parameters | None = None) -> None:
        """Send the query with that index, with these parameters added."""

    def close(self) -> None:
        self._tasks.cancel()

    async def _dial(self, protocol: Callable[[], asyncio.Protocol]) -> str:
        """Why it failed, if it did."""
        try:
            loop = asyncio.get_running_loop()
            await loop.create_connection(protocol, self.endpoint.host, self.endpoint.port, ssl=self._tls)
        except OSError as error:
            return f"cannot connect to {self.endpoint}: {error.strerror or error}"
        return ""
