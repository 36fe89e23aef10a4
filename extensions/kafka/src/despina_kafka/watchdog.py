"""Finds the messages that a model has stopped working on.

The server ends a hung batch only when nobody waits for it, and a message, unlike a client, never hangs up.
"""

from collections import defaultdict
from collections.abc import Iterable

from despina.plugins.gateway import Request


class Watchdog:
    """For each model, it watches the requests that were open at one moment, until all of them have ended.

    A long queue keeps shrinking that group, so only a model that answers none of them runs out of time.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._groups: dict[str, tuple[set[Request], float]] = {}
        """Each with the time at which it last shrank."""

    def overdue(self, open_requests: Iterable[Request], now: float) -> list[Request]:
        """All open requests of the models that have run out of time."""
        by_model: dict[str, set[Request]] = defaultdict(set)
        for request in open_requests:
            by_model[request.model].add(request)
        groups, late = {}, list[Request]()
        for model, requests in by_model.items():
            watched, since = self._groups.get(model, (set(), now))
            if not watched or not watched <= requests:
                groups[model] = watched & requests or requests, now
            elif now - since < self._timeout:
                groups[model] = watched, since
            else:
                late += requests
        self._groups = groups
        return late
