"""Items ordered by deadline, which can leave early at constant amortised cost."""

import heapq
import itertools
from collections.abc import Hashable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Deadlines(Generic[T]):
    """A heap of timeouts for a scheduler. An item that is discarded leaves a blank entry, which is swept later."""

    def __init__(self) -> None:
        self._heap: list[list[Any]] = []
        self._entries: dict[T, list[Any]] = {}
        self._order = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, item: T, deadline: int) -> None:
        """An item that already has a deadline keeps the earlier one."""
        if item in self._entries and self._entries[item][0] <= deadline:
            return
        self.discard(item)
        entry = self._entries[item] = [deadline, next(self._order), item]
        heapq.heappush(self._heap, entry)

    def discard(self, item: T) -> None:
        if (entry := self._entries.pop(item, None)) is not None:
            entry[2] = None
            if len(self._heap) > 2 * len(self._entries) + 64:
                self._heap = list(self._entries.values())
                heapq.heapify(self._heap)

    def earliest(self) -> int | None:
        while self._heap and self._heap[0][2] is None:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def due(self, now: int) -> Iterator[T]:
        """Remove and yield the items whose deadline has come."""
        while (deadline := self.earliest()) is not None and deadline <= now:
            item: T = self._heap[0][2]
            self.discard(item)
            yield item


def sooner(first: int | None, second: int | None) -> int | None:
    """The earlier of two times, where None is never."""
    if first is None:
        return second
    return first if second is None else min(first, second)
