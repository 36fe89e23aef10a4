"""Applies the rate limiter: an instance gets its batch when it is granted a turn."""

from collections.abc import Collection, Iterable, Mapping
from time import monotonic_ns

from despina.builtin.rate_limiter.resources import CPU, Claim, Pool, RateLimiter
from despina.engine.execution.instance import Instance


class InstanceRateLimiter:
    def __init__(self, capacities: Mapping[Pool, int]) -> None:
        self._limiter = RateLimiter(capacities)
        self._claims: dict[Instance, Claim] = {}
        self._granting = False

    def join(self, instance: Instance) -> None:
        spec = instance.spec
        device = spec.device if spec.kind == "GPU" else CPU
        self._claims[instance] = self._limiter.register(spec.group.get("rate_limiter", {}), device, instance)

    def leave(self, instances: Iterable[Instance]) -> None:
        for instance in instances:
            if instance in self._claims:
                self._limiter.unregister(self._claims.pop(instance))
        self._grant()

    def offer(self, instances: Iterable[Instance]) -> None:
        """These are free, and their model has requests waiting."""
        for instance in instances:
            self._limiter.request(self._claims[instance])
        self._grant()

    def give_back(self, instance: Instance, *, ask_again: bool) -> None:
        if (claim := self._claims.get(instance)) is not None:
            self._limiter.release(claim, executed=True)
            # Before anyone is granted, or a high priority could never have two turns in a row.
            if ask_again:
                self._limiter.request(claim)
            self._grant()

    def starves(self, instance: Instance, stuck: Collection[Instance]) -> bool:
        claims = self._claims
        return instance in claims and self._limiter.starves(claims[instance], [claims[i] for i in stuck if i in claims])

    def _grant(self) -> None:
        if self._granting:
            return
        self._granting = True
        try:
            while (claim := self._limiter.grant()) is not None:
                model = claim.holder.model
                now = monotonic_ns()
                model.scheduler.expire(now)
                if not model.feed(claim.holder, now):
                    self._limiter.release(claim, executed=False)
                model.settle()
        finally:
            self._granting = False
