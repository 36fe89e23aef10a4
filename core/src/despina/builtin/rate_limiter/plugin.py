"""The flags and hooks of `--rate-limit`."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from despina.builtin.rate_limiter.resources import CPU, Claim, Pool, RateLimiter
from despina.plugins import hookimpl
from despina.plugins.engine import InstanceLimiter, LimitedInstance
from despina.plugins.errors import ConfigWarning, InvalidArgument, quote
from despina.plugins.settings import Options, setting


@dataclass(frozen=True)
class RateLimitSettings:
    """Rate limits"""

    rate_limit: str = setting("off", "make instances take turns at resources", choices=("off", "execution_count"))
    rate_limit_resource: tuple[str, ...] = setting(
        (),
        "how much there is of a resource",
        value="NAME:COUNT[:GPU]",
        needs=(lambda settings: settings.rate_limit != "off", "--rate-limit=execution_count"),
    )

    def __post_init__(self) -> None:
        self.capacities()

    def capacities(self) -> dict[Pool, int]:
        capacities: dict[Pool, int] = {}
        for item in self.rate_limit_resource:
            name, *numbers = item.split(":")
            if not name or len(numbers) not in (1, 2) or not all(number.isdecimal() for number in numbers):
                raise InvalidArgument(f"--rate-limit-resource is {quote(item)} but takes NAME:COUNT or NAME:COUNT:GPU")
            capacities[name, int(numbers[1]) if numbers[1:] else None] = int(numbers[0])
        return capacities


@hookimpl
def despina_settings() -> list[type]:
    return [RateLimitSettings]


@hookimpl
def despina_config_fields() -> list[str]:
    return ["instance_group.rate_limiter"]


@hookimpl
def despina_configure(options: Options) -> object:
    settings = options[RateLimitSettings]
    return _Off() if settings.rate_limit == "off" else InstanceRateLimiter(settings.capacities())


class _Off:
    """The plugin's state without `--rate-limit`. It warns of each config that sets a `rate_limiter`."""

    @hookimpl
    def despina_check_config(self, config: dict[str, Any]) -> Iterator[ConfigWarning]:
        for index, group in enumerate(config["instance_group"]):
            if any(group.get("rate_limiter", {}).values()):
                message = "'rate_limiter' has no effect without --rate-limit=execution_count"
                yield ConfigWarning(message, f"instance_group[{index}].rate_limiter")


class InstanceRateLimiter(InstanceLimiter):
    """Keeps a claim for each instance, and gives an instance its turn whenever `RateLimiter` grants that claim."""

    def __init__(self, capacities: Mapping[Pool, int]) -> None:
        self._limiter = RateLimiter(capacities)
        self._claims: dict[LimitedInstance, Claim] = {}
        self._granting = False

    @hookimpl
    def despina_instance_limiter(self) -> InstanceLimiter:
        return self

    def add(self, instance: LimitedInstance) -> None:
        device = CPU if instance.gpu is None else instance.gpu
        self._claims[instance] = self._limiter.register(instance.group.get("rate_limiter", {}), device, instance)

    def remove(self, instances: Iterable[LimitedInstance]) -> None:
        for instance in instances:
            if instance in self._claims:
                self._limiter.unregister(self._claims.pop(instance))
        self._grant()

    def request_turns(self, instances: Iterable[LimitedInstance]) -> None:
        for instance in instances:
            self._limiter.request(self._claims[instance])
        self._grant()

    def end_turn(self, instance: LimitedInstance, *, wants_another: bool) -> None:
        if (claim := self._claims.get(instance)) is not None:
            self._limiter.release(claim, executed=True)
            # Before anyone is granted, or a high priority could never have two turns in a row.
            if wants_another:
                self._limiter.request(claim)
            self._grant()

    def starves(self, instance: LimitedInstance, stuck: Collection[LimitedInstance]) -> bool:
        claims = self._claims
        return instance in claims and self._limiter.starves(claims[instance], [claims[i] for i in stuck if i in claims])

    def _grant(self) -> None:
        if self._granting:
            return  # An instance's turn has led back here, and the loop below goes on after it.
        self._granting = True
        try:
            while (claim := self._limiter.grant()) is not None:
                if not claim.holder.take_turn():
                    self._limiter.release(claim, executed=False)
        finally:
            self._granting = False
