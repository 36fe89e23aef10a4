"""Runs one of the batches that `warmup` makes, on an instance that takes no other requests yet."""

import asyncio
from collections.abc import Callable, Sequence

from despina.base.errors import Error, error_for
from despina.base.records import Request, Response
from despina.hosting.host import Host
from despina.hosting.runner import cost

WarmUpBatches = Callable[[], list[tuple[str, list[Request]]]]
"""Makes each sample's name and batch. It may read files."""


class WarmUpRun:
    """One sample's batch. While it runs, its `Instance` passes on all that the host reports."""

    def __init__(self, host: Host, name: str, batch: list[Request]) -> None:
        self._host = host
        self._name = name
        self._batch = batch
        self._unanswered = set(batch)
        self._has_returned = False
        self._outcome: asyncio.Future[Error | None] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """Returns once the batch has returned and each request has ended. Raises at the first failure."""
        self._host.execute(self._batch)
        if (error := await self._outcome) is not None:
            raise error_for(error.code, f"warm-up sample '{self._name}' failed: {error.message}")

    def batch_done(self, responses: Sequence[Response | None]) -> None:
        self._has_returned = True
        for request, response in zip(self._batch, responses, strict=True):
            self.responded(request, response)

    def responded(self, request: Request, response: Response | None) -> None:
        if response is not None and response.final:
            self._unanswered.discard(request)
        elif response is not None:
            self._host.confirm(request, cost(response))
        if response is not None and response.error is not None:
            self.end(response.error)
        elif self._has_returned and not self._unanswered:
            self.end(None)

    def end(self, error: Error | None) -> None:
        if not self._outcome.done():
            self._outcome.set_result(error)
