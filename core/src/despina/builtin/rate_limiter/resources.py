"""The rate limiter: instances of all models take turns at named resources."""

import collections
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from despina.plugins.errors import ConfigError

Pool = tuple[str, int | None]
"""A resource's name and its device: a GPU's index, `CPU`, or None for a global resource."""

CPU = -1


@dataclass(eq=False)
class Claim:
    """What one instance, the `holder`, needs for a turn, and its place in the order of turns."""

    demand: Mapping[Pool, int]
    priority: int
    holder: Any
    score: int = 0
    """Executions times priority. The lowest goes first."""


class RateLimiter:
    """Counts the resources in use, and says whose turn is next. It does no I/O; `InstanceRateLimiter` calls it."""

    def __init__(self, capacities: Mapping[Pool, int]) -> None:
        """In `capacities`, a device of None stands for every device. With none given, demands set them."""
        self._given = capacities
        self._claims: set[Claim] = set()
        self._capacity: dict[Pool, int] = {}
        self._used: collections.Counter[Pool] = collections.Counter()
        self._waiting: dict[Claim, None] = {}
        self._holding: set[Claim] = set()
        self._last_score = 0

    def register(self, options: Mapping[str, Any], device: int, holder: Any) -> Claim:
        """`options` is an instance group's `rate_limiter`."""
        demand = {
            (resource["name"], None if resource["global"] else device): resource["count"]
            for resource in options.get("resources", ())
        }
        for (name, place), count in demand.items():
            if any(name == other and (place is None) != (where is None) for other, where in [*self._capacity, *demand]):
                raise ConfigError(f"resource '{name}' is declared both as global and per device", "instance_group")
            if self._given and count > (limit := self._limit((name, place))):
                message = f"an instance needs {count} of resource '{name}' but --rate-limit-resource provides {limit}"
                raise ConfigError(message, "instance_group")
        claim = Claim(demand, max(1, options.get("priority", 0)), holder)
        self._claims.add(claim)
        self._resize()
        return claim

    def unregister(self, claim: Claim) -> None:
        self.release(claim, executed=False)
        self._claims.discard(claim)
        self._resize()

    def _limit(self, pool: Pool) -> int:
        return self._given.get(pool, self._given.get((pool[0], None), 0))

    def _resize(self) -> None:
        self._capacity = {}
        for claim in self._claims:
            for pool, count in claim.demand.items():
                self._capacity[pool] = self._limit(pool) if self._given else max(count, self._capacity.get(pool, 0))

    def request(self, claim: Claim) -> None:
        """The instance is free and has work."""
        if claim not in self._holding and claim not in self._waiting:
            # Time spent idle, or not yet loaded, earns the next turn but not a run of them.
            claim.score = max(claim.score, self._last_score)
            self._waiting[claim] = None

    def grant(self) -> Claim | None:
        """Give the first in line all that it needs, or nothing to anyone."""
        first = self._first()
        if first is None or not self._fits(first, self._used):
            return None
        del self._waiting[first]
        self._holding.add(first)
        self._used.update(first.demand)
        self._last_score = first.score
        return first

    def release(self, claim: Claim, *, executed: bool) -> None:
        self._waiting.pop(claim, None)
        if claim in self._holding:
            self._holding.remove(claim)
            self._used.subtract(claim.demand)
            if executed:
                claim.score += claim.priority

    def starves(self, claim: Claim, stuck: Collection[Claim]) -> bool:
        """Whether `claim` waits for ever if the `stuck` never release what they hold."""
        held: collections.Counter[Pool] = collections.Counter()
        for other in self._holding.intersection(stuck):
            held.update(other.demand)
        first = self._first()
        return claim in self._waiting and first is not None and not self._fits(first, held)

    def _first(self) -> Claim | None:
        return min(self._waiting, key=lambda claim: (claim.score, claim.priority), default=None)

    def _fits(self, claim: Claim, used: Mapping[Pool, int]) -> bool:
        return all(used[pool] + count <= self._capacity[pool] for pool, count in claim.demand.items())
