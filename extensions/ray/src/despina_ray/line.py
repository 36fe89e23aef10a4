"""A replica's end of a line: one long Serve call that carries a stream, or all the steps of a sequence.

While the call is open Serve counts it as load, and does not take the replica away.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

from despina.base.errors import explained
from despina.base.gateway import Gateway
from despina.base.records import Request, Response
from despina_ray.parcels import Parcel, pack_response, unpack_request

Order = tuple[str, int, Any]
"""From the frontend: `submit` with a parcel, `pause` with a flag, or `cancel`; each for one ticket."""
Answer = tuple[int, Parcel]

HEARTBEAT = 10.0
"""The most seconds between a frontend's orders, which may be none."""

_SILENCE = 12 * HEARTBEAT
_LOOK = 1.0  # Seconds between looks at whether a sequence has timed out.
_BACKLOG = 64  # Answers that Ray has yet to take, at which the model is made to wait.


class Line:
    """Use it on the engine's loop."""

    def __init__(self, gateway: Gateway, in_use: Callable[[], bool]) -> None:
        """`in_use` says whether the engine holds the line's sequence."""
        self._gateway = gateway
        self._in_use = in_use
        self._open: dict[int, Request] = {}
        self._paused: set[int] = set()
        self._answers: list[Answer] = []
        self._stirred = asyncio.Event()
        self._heard = time.monotonic()
        self._closed = False

    def take(self, orders: Iterable[Order]) -> None:
        """A closed line takes nothing. The frontend then sends those requests again, on a new one."""
        self._heard = time.monotonic()
        for kind, ticket, value in () if self._closed else orders:
            if kind == "submit":
                self._submit(ticket, value)
            elif ticket not in self._open:
                continue
            elif kind == "cancel":
                self._gateway.cancel(self._open[ticket])
            else:
                self._paused.add(ticket) if value else self._paused.discard(ticket)
                self._regulate(ticket)

    def _submit(self, ticket: int, parcel: Parcel) -> None:
        self._open[ticket] = request = unpack_request(parcel)
        try:
            self._gateway.submit(request, functools.partial(self._answer, ticket))
        except Exception as error:
            self._answer(ticket, Response(error=explained(error)))

    def _answer(self, ticket: int, response: Response) -> None:
        if response.final:
            del self._open[ticket]
            self._paused.discard(ticket)
        if not self._closed:
            self._answers.append((ticket, pack_response(response)))
            self._regulate(ticket)
            self._stirred.set()

    def _regulate(self, ticket: int) -> None:
        if ticket in self._open:
            self._gateway.pause(self._open[ticket], ticket in self._paused or len(self._answers) >= _BACKLOG)

    async def answers(self) -> list[Answer]:
        """Wait for more. None come once every request has ended and the sequence is over."""
        while not self._answers:
            if not self._open and not self._in_use():
                self._closed = True
                return []
            if time.monotonic() - self._heard > _SILENCE:
                raise ConnectionError(f"the frontend has been silent for {_SILENCE:g} s")
            self._stirred.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOK):
                    await self._stirred.wait()
        answers, self._answers = self._answers, []
        for ticket in list(self._open):
            self._regulate(ticket)
        return answers

    def close(self) -> None:
        self._closed = True
        for request in list(self._open.values()):
            self._gateway.pause(request, False)
            self._gateway.cancel(request)
