"""The interface of a rate limiter: something that makes the instances of all models take turns."""

import abc
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol


class LimitedInstance(Protocol):
    """An instance as a limiter sees it."""

    @property
    def gpu(self) -> int | None: ...

    @property
    def group(self) -> Mapping[str, Any]:
        """Its entry in the config's `instance_group`."""

    def take_turn(self) -> bool:
        """Start its next batch. False if its model has none to give it now."""


class InstanceLimiter(abc.ABC):
    """While an engine has one, a free instance takes a batch only when the limiter calls its `take_turn`."""

    @abc.abstractmethod
    def add(self, instance: LimitedInstance) -> None:
        """Called before the instance starts. Raising a `ConfigError` fails its load."""

    @abc.abstractmethod
    def remove(self, instances: Iterable[LimitedInstance]) -> None:
        """Called as they close. Some may never have been added."""

    @abc.abstractmethod
    def request_turns(self, instances: Iterable[LimitedInstance]) -> None:
        """These are free, and their model has requests waiting. Some may have asked already."""

    @abc.abstractmethod
    def end_turn(self, instance: LimitedInstance, *, wants_another: bool) -> None:
        """It has finished its batch, or has died."""

    @abc.abstractmethod
    def starves(self, instance: LimitedInstance, stuck: Collection[LimitedInstance]) -> bool:
        """Whether it could never get a turn while the `stuck` ones keep theirs. Deadlock detection asks this."""
