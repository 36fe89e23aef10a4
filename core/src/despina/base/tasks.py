"""Background tasks, and waiting for a change without polling."""

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine
from typing import Any, TypeVar

from despina.base.errors import Error

log = logging.getLogger("despina")

T = TypeVar("T")


class Tasks(set[asyncio.Task[Any]]):
    """The background tasks that have not ended. The event loop itself holds only weak references to them."""

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """An `Error` that the task raises is for whoever awaits it to report. Any other exception is logged."""
        task = asyncio.create_task(work)
        self.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self.discard(task)
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, Error):
            log.error("a background task failed", exc_info=error)

    def cancel(self) -> None:
        for task in self:
            task.cancel()

    async def wait(self) -> None:
        """Until none is left, those that are started meanwhile included."""
        while self:
            await asyncio.wait(self)


class Signal:
    """Wakes the tasks that wait for some state to change. They check that state again themselves."""

    __slots__ = ("waiters",)

    def __init__(self) -> None:
        self.waiters: list[asyncio.Future[None]] = []
        """A hot path tests this first, which is cheaper than calling `notify`."""

    def notify(self) -> None:
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await wait_for_any([self])


async def wait_for_any(signals: Collection[Signal]) -> None:
    waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    for signal in signals:
        signal.waiters.append(waiter)
    try:
        await waiter
    finally:
        for signal in signals:
            signal.waiters.remove(waiter)
