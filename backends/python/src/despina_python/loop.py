"""The event loop on which a model's coroutines run."""

import asyncio
import concurrent.futures
import contextvars
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

# How long an unload waits for coroutines that go on after their requests have ended.
_GRACE_SECONDS = 10


class Loop:
    """Starts at its first use and keeps running between batches, so a model's background tasks do too."""

    def __init__(self, name: str) -> None:
        self._thread = threading.Thread(target=self._run, name=f"{name} loop", daemon=True)
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._running: set[concurrent.futures.Future[Any]] = set()
        self._stopping = False

    def start(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """Run a coroutine, with this thread's context variables."""
        with self._lock:
            if self._loop is None:
                # A loop keeps the context that it is made in, and this thread's holds a batch and its inputs.
                self._loop = contextvars.Context().run(asyncio.new_event_loop)
                self._thread.start()
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    def settle(self) -> None:
        concurrent.futures.wait(self._running.copy(), _GRACE_SECONDS)

    def close(self) -> None:
        if self._loop is not None:
            self._stopping = True
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(_GRACE_SECONDS)

    def _run(self) -> None:
        loop = self._loop
        assert loop is not None
        asyncio.set_event_loop(loop)
        while True:
            try:
                loop.run_forever()
            except (SystemExit, KeyboardInterrupt):
                continue  # A task raised it, and whoever awaits that task gets it too.
            if self._stopping:
                break
        tasks = asyncio.all_tasks(loop)
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
