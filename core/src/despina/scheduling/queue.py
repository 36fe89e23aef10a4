"""The dynamic batcher's queue: priority levels, each with its own limit and timeout."""

import bisect
import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from despina.base.records import Request
from despina.scheduling.deadlines import Deadlines
from despina.scheduling.scheduler import queue_full

# Ordered sets from which any member can leave at constant cost.
Line = collections.OrderedDict[Request, None]


class _Level:
    def __init__(self, policy: Mapping[str, Any]) -> None:
        self.limit: int = policy.get("max_queue_size", 0)
        self.timeout_us: int = policy.get("default_timeout_microseconds", 0)
        self.may_override: bool = policy.get("allow_timeout_override", False)
        self.delays: bool = policy.get("timeout_action") == "DELAY"
        self.waiting = Line()
        self.delayed = Line()
        self.rows = 0


class Queue:
    """A `DynamicBatcher`'s waiting requests, which iterate in the order in which they are to run.

    Priority level 1 comes first. Within a level, those that `timeout_action: DELAY` has set back come last.
    """

    def __init__(self, model: str, batching: Mapping[str, Any]) -> None:
        self._model = model
        self._count: int = batching.get("priority_levels", 0)
        self._default: int = batching.get("default_priority_level", 0)
        self._default_policy = batching.get("default_queue_policy", {})
        self._policies = {int(level): policy for level, policy in batching.get("priority_queue_policy", {}).items()}
        # Only levels in use exist, since a config may declare billions.
        self._levels = {self._default: self._new_level(self._default)}
        self._numbers = [self._default]
        self._deadlines: Deadlines[Request] = Deadlines()
        self.size = 0
        levels = map(_Level, (self._default_policy, *self._policies.values()))
        self.has_timeouts = any(level.timeout_us or level.may_override for level in levels)

    def _new_level(self, number: int) -> _Level:
        return _Level(self._policies.get(number, self._default_policy))

    def _number(self, request: Request) -> int:
        return request.priority if 0 < request.priority <= self._count else self._default

    def _lines(self) -> Iterator[Line]:
        for number in self._numbers:
            yield self._levels[number].waiting
            yield self._levels[number].delayed

    def __iter__(self) -> Iterator[Request]:
        usual = self._levels[self._default].waiting
        return iter(usual) if len(usual) == self.size else itertools.chain.from_iterable(self._lines())

    def __len__(self) -> int:
        return self.size

    def __contains__(self, request: object) -> bool:
        return any(request in line for line in self._lines())

    def oldest(self) -> Request | None:
        """The request that has waited longest, at any level."""
        fronts = (next(iter(line)) for line in self._lines() if line)
        return min(fronts, key=lambda request: request.arrived, default=None)

    def rows(self, ahead_of: Request | None = None) -> int:
        """The rows that wait: all of them, or those that would run before a new request."""
        last = self._numbers[-1] if ahead_of is None else self._number(ahead_of)
        return sum(self._levels[number].rows for number in self._numbers if number <= last)

    def append(self, request: Request) -> None:
        number = self._number(request) if request.priority else self._default
        level = self._levels.get(number)
        if level is None:
            level = self._levels[number] = self._new_level(number)
            bisect.insort(self._numbers, number)
        if level.limit and len(level.waiting) + len(level.delayed) >= level.limit:
            raise queue_full(request, f"{level.limit} requests wait for model '{self._model}'")
        level.waiting[request] = None
        self.size += 1
        level.rows += request.rows
        timeout = level.timeout_us
        if level.may_override and request.timeout_us and not 0 < timeout <= request.timeout_us:
            timeout = request.timeout_us
        if timeout:
            self._deadlines.add(request, request.arrived + timeout * 1000)

    def remove(self, request: Request) -> bool:
        """Returns whether it was waiting."""
        number = self._number(request) if request.priority else self._default
        level = self._levels.get(number)
        if level is None or (request not in level.waiting and request not in level.delayed):
            return False
        level.waiting.pop(request, None)
        level.delayed.pop(request, None)
        self.size -= 1
        level.rows -= request.rows
        if level.timeout_us or request.timeout_us:
            self._deadlines.discard(request)
        if number != self._default and not level.waiting and not level.delayed:
            del self._levels[number], self._numbers[bisect.bisect_left(self._numbers, number)]
        return True

    def remove_all(self, requests: list[Request]) -> None:
        """Each of them must be waiting."""
        level = self._levels[self._default]
        if self._deadlines or len(line := level.waiting) != self.size:
            for request in requests:
                self.remove(request)
            return
        # The usual case, with neither priorities nor timeouts in use.
        for request in requests:
            del line[request]
            level.rows -= request.rows
        self.size -= len(requests)

    def expire(self, now: int) -> list[Request]:
        """Apply each level's timeout action, and return the requests that are rejected."""
        if not self._deadlines:
            return []
        rejected = []
        for request in self._deadlines.due(now):
            level = self._levels[self._number(request)]
            if level.delays:
                level.delayed[request] = level.waiting.pop(request)
            else:
                self.remove(request)
                rejected.append(request)
        return rejected

    def next_deadline(self) -> int | None:
        return self._deadlines.earliest()
