"""Carries responses from the server's thread to the host's callbacks."""

import array
import queue
import threading
from collections.abc import Callable
from typing import Any

from despina import Error, Response
from despina.plugins.errors import explained
from despina.plugins.gateway import Gateway, Request
from despina.plugins.tensors import to_raw
from despina_embed.c_api.values import write_parameter, write_text
from despina_embed.datatypes import DATATYPES

Deliver = Callable[[list[tuple[bytes, bool, Any]]], None]
"""`deliver` in library/response.c."""

# With this many responses undelivered, a stream asks its model to wait.
_BACKLOG = 16
IDLE_SECONDS = 60.0
"""How long a thread stays with nothing to deliver. Its model may have been unloaded for good."""


class Submission:
    """One request, from its acceptance until its last callback."""

    __slots__ = ("callbacks", "delivered", "received", "request", "thread", "ticket")

    def __init__(self, ticket: int, callbacks: bytes, request: Request, thread: "CallbackThread") -> None:
        self.ticket = ticket
        self.callbacks = callbacks
        self.request = request
        self.thread = thread
        self.received = self.delivered = 0
        """Responses before the last. Each count is written by one thread only."""

    def receive(self, response: Response) -> None:
        """Called on the server's thread."""
        if not response.final:
            self.received += 1
            if self.received - self.delivered == _BACKLOG:
                # Asked for before the response is queued, so that the resumption is always asked for after it.
                self.thread.gateway.pause(self.request, True)
        self.thread.arrivals.put((self, response))


class CallbackThread(threading.Thread):
    """Calls the host back for one model, in order.

    On the server's own thread, a slow callback would stall every model, and one that loads a model or waits for
    another's answer would never return.
    """

    def __init__(
        self,
        gateway: Gateway,
        deliver: Deliver,
        submissions: dict[int, Submission],
        is_decoupled: Callable[[], bool],
        may_end: Callable[[], bool],
    ) -> None:
        """It takes each request out of `submissions` at its end, and asks `may_end` when it is idle."""
        super().__init__(name="callbacks", daemon=True)
        self.gateway = gateway
        self.arrivals: queue.SimpleQueue[tuple[Submission, Response] | None] = queue.SimpleQueue()
        """None ends the thread."""
        self._deliver = deliver
        self._submissions = submissions
        self._is_decoupled = is_decoupled
        self._may_end = may_end

    def run(self) -> None:
        while self._deliver_what_waits():
            pass

    def _deliver_what_waits(self) -> bool:
        """Returns whether more may come."""
        try:
            arrivals = [self.arrivals.get(timeout=IDLE_SECONDS)]
        except queue.Empty:
            return not self._may_end()
        for _ in range(self.arrivals.qsize()):
            arrivals.append(self.arrivals.get())
        deliveries, streams = [], []
        for arrival in filter(None, arrivals):
            submission, response = arrival
            if response.final:
                self._submissions.pop(submission.ticket, None)
            else:
                streams.append(submission)
            only_ends = response.empty and (submission.received or self._is_decoupled())
            deliveries.append((submission.callbacks, response.final, None if only_ends else _describe(response)))
        self._deliver(deliveries)
        for submission in streams:
            submission.delivered += 1
        for submission in set(streams):
            self.gateway.pause(submission.request, submission.received - submission.delivered >= _BACKLOG)
        return None not in arrivals


def _describe(response: Response) -> tuple[Any, ...]:
    """What `read_response` in library/response.c reads."""
    origin = response.model, int(response.version or -1), response.id
    error: Error | None = response.error
    if error is None:
        try:
            items: list[tuple[Any, ...]] = [
                (name, DATATYPES[tensor.dtype], array.array("q", tensor.shape).tobytes(), to_raw(tensor))
                for name, tensor in response.outputs.items()
            ]
            for key, value in response.parameters.items():
                items.append(write_parameter(key, value))
            return items, len(response.outputs), *origin
        except Exception as exception:  # The request must still end, and the thread go on.
            error = explained(exception)
    return [], 0, *origin, error.code.value, write_text(error.message)
