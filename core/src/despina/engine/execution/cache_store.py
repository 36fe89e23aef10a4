"""The interface of a place where the response cache keeps its entries."""

import abc
from collections.abc import Callable, Iterable

from despina.engine.statistics.custom_metrics import Sample


class CacheStore(abc.ABC):
    """Called on the engine's loop, so no method may block. A store that fails must only miss."""

    shared = False
    """Whether entries outlive this process, so that keys must name a model by its content."""

    @abc.abstractmethod
    def get(self, key: bytes, found: Callable[[bytes | None], None]) -> None:
        """Call `found` on the loop, after this has returned, with the value or None."""

    @abc.abstractmethod
    def put(self, key: bytes, value: bytes) -> None: ...

    def metrics(self) -> Iterable[Sample]:
        return ()

    async def close(self) -> None:  # noqa: B027 - optional
        pass
