"""Starts a child process again after it has died, and notices a crash loop."""

import asyncio
from collections.abc import Awaitable, Callable

from despina.base.errors import Error
from despina.base.timers import LOOP_CLOCK, SECOND, Clock

# All in seconds.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
CRASH_LOOP_PAUSE = 60.0
_STABLE = 30  # A child that lived this long was not in a crash loop.


class Supervisor:
    """Owns the restarts of one child: a model's worker, or a frontend process.

    The child's owner calls `started` when it is up, and `died` when it ends unasked. The supervisor then calls
    `restart` after a pause, which doubles with each failure in a row, until that returns without an `Error`.
    """

    def __init__(
        self,
        restart: Callable[[], Awaitable[None]],
        on_failure: Callable[[str], None],
        *,
        max_restarts: int | None = None,
        clock: Clock = LOOP_CLOCK,
    ) -> None:
        """`on_failure` hears the reason for each death, and for each restart that fails."""
        self._restart = restart
        self._on_failure = on_failure
        self._max_restarts = max_restarts
        self._clock = clock
        self._up_since = 0
        self._restarting: asyncio.Task[None] | None = None
        self.failures = 0
        """In a row. The owner sets it to 0 when the child has done useful work."""
        self.in_crash_loop = False
        """Whether there were more than `max_restarts` of them. Restarts go on, but seldom."""

    def started(self) -> None:
        self.in_crash_loop = False
        self._up_since = self._clock.now()

    def died(self, reason: str) -> None:
        if self._clock.now() - self._up_since > _STABLE * SECOND:
            self.failures = 0
        self._count_failure(reason)
        self._restarting = asyncio.create_task(self._recover())

    def stop(self) -> bool:
        """Make no more attempts. Returns whether one was under way or due."""
        return self._restarting is not None and self._restarting.cancel()

    async def wait_stopped(self) -> None:
        """After `stop`: until a restart that was under way has ended."""
        if self._restarting is not None:
            await asyncio.wait([self._restarting])

    def _count_failure(self, reason: str) -> None:
        self.failures += 1
        self.in_crash_loop = self._max_restarts is not None and self.failures > self._max_restarts
        self._on_failure(reason)

    async def _recover(self) -> None:
        while True:
            pause = min(_FIRST_PAUSE * 2 ** min(self.failures - 1, 16), _LONGEST_PAUSE)
            await self._clock.sleep(CRASH_LOOP_PAUSE if self.in_crash_loop else pause)
            try:
                await self._restart()
            except (Error, OSError) as error:
                self._count_failure(str(error))
            else:
                return
