"""Adapts an async generator to `execute`, for engines that schedule their own work."""

import abc
import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from despina.backend.context import Context
from despina.backend.model import Model, Request
from despina.base.errors import Cancelled, Error, without_frames
from despina.base.records import Response

_GRACE_SECONDS = 5


class StreamModel(Model):
    """A decoupled model. Every request starts at once, as a task on `self.loop`. Write `generate`."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, name=f"{context.instance} loop", daemon=True)
        self._thread.start()
        self._running: set[concurrent.futures.Future[None]] = set()

    @abc.abstractmethod
    def generate(self, request: Request) -> AsyncGenerator[Mapping[str, Any] | Response, None]:
        """Yield outputs, or a `Response` to add parameters. The task is cancelled if the caller goes away."""

    def execute(self, requests: Sequence[Request]) -> None:
        for request in requests:
            future = asyncio.run_coroutine_threadsafe(self._serve(request), self.loop)
            self._running.add(future)
            future.add_done_callback(self._running.discard)

    def close(self) -> None:
        # Their requests have been cancelled or have ended, and their `finally` blocks still need the loop.
        concurrent.futures.wait(self._running.copy(), _GRACE_SECONDS)
        asyncio.run_coroutine_threadsafe(self.loop.shutdown_asyncgens(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    async def _serve(self, request: Any) -> None:
        task = asyncio.current_task()
        assert task is not None
        room = asyncio.Event()
        interrupted = False

        def changed() -> None:
            nonlocal interrupted
            room.set()
            # Only once, or the generator's own clean-up would be cancelled too.
            if request.cancelled and not interrupted:
                interrupted = task.cancel()

        request.outlet.watch(request, lambda: self.loop.call_soon_threadsafe(changed))
        ending: Error | None = None
        try:
            if request.cancelled:
                raise asyncio.CancelledError
            async with contextlib.aclosing(self.generate(request)) as results:
                async for result in results:
                    # Waiting here keeps `send` from blocking the loop that all requests share.
                    while request.outlet.congested(request):
                        await room.wait()
                        room.clear()
                    response = result if isinstance(result, Response) else Response(dict(result))
                    request.send(response.outputs, response.parameters)
                    if request.answered:
                        return
                    # A generator that never awaits would hold off its own cancellation, and every other stream.
                    await asyncio.sleep(0)
        except asyncio.CancelledError:
            ending = Cancelled("the request was cancelled")
        except Exception as error:
            if not isinstance(error, Error):
                self.context.logger.exception("generate failed")
            ending = without_frames(error)
        # `generate` may have sent its last response itself.
        if not request.answered:
            request.outlet.send(request, Response(error=ending))
