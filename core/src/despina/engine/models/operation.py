"""One call's work on the repositories: what each name means, and the loads that it has started."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import Literal, NamedTuple

from despina.engine.models.overrides import Override
from despina.engine.models.snapshot import Move
from despina.repository.files import Stamp
from despina.repository.repositories import Listing
from despina.repository.scanning import conflict, printable
from despina.repository.stored import StoredModel


class Target(NamedTuple):
    """A model to load."""

    key: str
    name: str
    stored: StoredModel | None
    """None if no repository has it, or if there is a `conflict`."""
    conflict: str = ""
    override: Override | None = None
    move: Move | None = None
    settled: Stamp | None = None
    """Load it only if its files are still these."""


class UnsettledError(Exception):
    """A model's files are changing, so it is left as it is."""


@dataclass
class Operation:
    """Within one, each model is loaded at most once."""

    members: Literal["all", "missing", "none"]
    """Which members an ensemble loads."""
    listing: Listing | None = None
    """A scan of everything. Without one, each name is looked up."""
    demanded: bool = False
    started: int = field(default_factory=monotonic_ns)
    loads: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)
    """The names of the models that it has changed."""
    _found: dict[str, asyncio.Future[Listing]] = field(default_factory=dict)

    async def look_up(self, name: str, find: Callable[[str], Awaitable[Listing]]) -> Listing:
        if self.listing is not None:
            return self.listing
        if name not in self._found:
            self._found[name] = asyncio.ensure_future(find(name))
        return await self._found[name]


def key_of(name: str, namespace: str, namespacing: bool) -> str:
    return f"{namespace}::{name}" if namespacing else name


def targets_of(name: str, listing: Listing, namespacing: bool) -> list[Target]:
    """With namespacing, a name means the model of every repository that has one."""
    rivals, shown = listing.models.get(name, []), printable(name)
    targets = []
    for group in [[each] for each in rivals] if namespacing or not rivals else [rivals]:
        reason = conflict(name, [each.place for each in group])
        key = key_of(shown, group[0].namespace, namespacing)
        targets.append(Target(key, shown, None if reason else group[0], reason))
    return targets
