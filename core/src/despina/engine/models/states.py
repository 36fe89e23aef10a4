"""The life of a model version: its states, every transition between them, and the record that holds them.

Each load of a version is one `LoadedVersion`, which moves through these states once and never goes back. A reload
makes a second one beside the first, so a version number can be in two states at a time.

    LOADING --built--> WARM --publish--> SERVING --retire--> DRAINING --drained--> CLOSING --released--> CLOSED
       |                 |                                                                                  ^
       +-----------------+------------------------------abandon---------------------------------------------+

LOADING    It is wanted, and is waiting for its turn or being built.
WARM       Its instances have started and warmed up. It waits for the model's other versions, and gets no request.
SERVING    Requests are routed to it.
DRAINING   New requests go elsewhere. It finishes those that it has, and its open sequences.
CLOSING    Its instances are being stopped.
CLOSED     It holds nothing. The record drops it, and keeps only the reason, for the index.

Three rules hold, and make a reload safe:

1. All of a model's versions are published in one step, in which those that they replace are retired. A request
   therefore sees the old set or the new one.
2. A load that fails abandons all that it has built, and leaves what serves untouched.
3. Only one load or unload of a model runs at a time, under the record's lock. Draining goes on outside it.

Nothing here does any work. `LoadTransaction` builds and publishes, and `Unloader` drains and closes; each reports its
steps to `ModelRecord`, the only place where a state changes. Control calls, polling and plugins only tell
`ModelManager` what they want.
"""

import asyncio
import enum
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from despina.discovery.manager import survive
from despina.engine.execution.model_version import Health, ModelVersion, Readiness
from despina.engine.models.loader import VersionLoader
from despina.engine.models.overrides import Override
from despina.engine.models.selection import VersionSelection
from despina.engine.models.snapshot import ModelSnapshot
from despina.repository.files import Stamp
from despina.repository.plan import Recipe

_MOST_ENDED = 100  # How many closed versions of one model the index lists.


class State(enum.Enum):
    LOADING = enum.auto()
    WARM = enum.auto()
    SERVING = enum.auto()
    DRAINING = enum.auto()
    CLOSING = enum.auto()
    CLOSED = enum.auto()


class Event(enum.Enum):
    BUILT = enum.auto()
    ABANDON = enum.auto()
    PUBLISH = enum.auto()
    RETIRE = enum.auto()
    DRAINED = enum.auto()
    RELEASED = enum.auto()


TRANSITIONS = {
    (State.LOADING, Event.BUILT): State.WARM,
    (State.LOADING, Event.ABANDON): State.CLOSED,
    (State.WARM, Event.PUBLISH): State.SERVING,
    (State.WARM, Event.ABANDON): State.CLOSED,
    (State.SERVING, Event.RETIRE): State.DRAINING,
    (State.DRAINING, Event.DRAINED): State.CLOSING,
    (State.CLOSING, Event.RELEASED): State.CLOSED,
}

UNPUBLISHED = (State.LOADING, State.WARM)
RETIRED = (State.DRAINING, State.CLOSING)


class IllegalTransitionError(Exception):
    """A bug in the engine. No input can cause one."""


@dataclass(eq=False)
class LoadedVersion:
    """One load of one version. From WARM on, it has a `model`, and the `loader` and `recipe` that made it."""

    number: int
    state: State = State.LOADING
    reason: str = ""
    """Why it was retired."""

    def __post_init__(self) -> None:
        self.model: ModelVersion
        self.loader: VersionLoader
        self.recipe: Recipe


Cleanup = Callable[[], Awaitable[None]]


class ModelRecord:
    """All that the engine knows of one model: what is wanted of it, and the state of each of its versions.

    `ModelRegistry` owns the records. Plugins may read one, and change it only through `ModelManager`.
    """

    def __init__(self, key: str, name: str, namespace: str = "") -> None:
        self.key = key
        """Its name or, with namespacing, `REPOSITORY::NAME`."""
        self.name = name
        self.namespace = namespace

        # Its versions. Only the methods below change these.
        self.versions: list[LoadedVersion] = []
        """Those that are not CLOSED, oldest first."""
        self.serving: dict[int, ModelVersion] = {}
        self.selection: VersionSelection | None = None
        """The one that was last published."""
        self._ended: dict[int, str] = {}
        """Why each version that has closed, or has failed to load, is unavailable."""

        # What is wanted of it. `ModelManager` sets these.
        self.wanted = False
        """Asked for, and not unloaded since. An ensemble that has lost a member is still wanted."""
        self.implicit = True
        """Whether it was loaded only as a step of an ensemble."""
        self.demanded = False
        """Whether it was last loaded because a request came for it."""
        self.override: Override | None = None
        self.members: frozenset[str] = frozenset()
        """For an ensemble, the keys of its steps' models."""
        self.ensemble_snapshot: ModelSnapshot | None = None
        """For an ensemble, what to build it from again when a member changes."""

        # Its loads.
        self.lock = asyncio.Lock()
        self.loads_queued = 0
        """Loads that hold the lock or wait for it."""
        self.awaited_members: frozenset[str] = frozenset()
        """The members that the load in progress needs."""
        self.needed = asyncio.Event()
        """Set while another load waits for this one's, and might hold the slot or the memory that it is waiting for."""
        self.unload_waits = asyncio.Event()
        """Set while an unload waits for the lock. A load that seems to hang then gives up."""
        self.failure = ""
        """Why the last load failed."""
        self.changed_at = 0
        """When the last load or unload ended, by the engine's clock."""
        self.stamp: Stamp | None = None
        """Its files as the last load saw them, whether or not that succeeded. Polling compares with this."""
        self.scratch: dict[Path, Cleanup | None] = {}
        """Temporary folders that its versions run from, each with what removes it if deleting is not enough."""

    @property
    def live(self) -> int | None:
        """The version that answers when none is named, or that last did."""
        return None if self.selection is None else self.selection.live

    @property
    def changing(self) -> bool:
        return self.lock.locked()

    def in_state(self, *states: State) -> list[LoadedVersion]:
        return [version for version in self.versions if version.state in states]

    def retiring(self) -> list[ModelVersion]:
        return [version.model for version in self.in_state(*RETIRED)]

    def built(self) -> list[ModelVersion]:
        """Every version that holds instances, whatever its state."""
        return [version.model for version in self.versions if version.state is not State.LOADING]

    def begin_loading(self, number: int) -> LoadedVersion:
        """The version of that number that is LOADING, which is made if there is none."""
        for version in self.in_state(State.LOADING):
            if version.number == number:
                return version
        self.versions.append(LoadedVersion(number))
        return self.versions[-1]

    def apply(self, version: LoadedVersion, event: Event) -> None:
        if (version.state, event) not in TRANSITIONS:
            raise IllegalTransitionError(f"'{self.key}' version {version.number}: {event.name} in {version.state.name}")
        version.state = TRANSITIONS[version.state, event]
        if version.state is State.CLOSED:
            self.versions.remove(version)
            if version.reason and version.number not in self.serving:
                self._ended[version.number] = version.reason
                if len(self._ended) > _MOST_ENDED:
                    del self._ended[next(iter(self._ended))]

    def abandon(self, versions: Collection[LoadedVersion], reason: str) -> None:
        """Give up versions that were never published. Their models have been closed.

        While others serve, the index shows the failure beside those, so these leave no row of their own.
        """
        for version in versions:
            version.reason = "" if self.serving else reason
            self.apply(version, Event.ABANDON)

    def publish(
        self, versions: Collection[LoadedVersion], selection: VersionSelection | None, reason: str
    ) -> list[LoadedVersion]:
        """Make exactly these versions serve. Returns those that this retires, for `reason`."""
        retired = [version for version in self.in_state(State.SERVING) if version not in versions]
        for version in retired:
            version.reason = reason
            self.apply(version, Event.RETIRE)
        for version in versions:
            if version.state is not State.SERVING:
                self.apply(version, Event.PUBLISH)
            self._ended.pop(version.number, None)
        if not versions:
            self._ended = dict.fromkeys(self._ended, reason)
        self.serving = {version.number: version.model for version in versions}
        previous, self.selection = self.selection, selection
        if selection is not None:
            with survive(selection.plugin, "despina_select_versions"):
                selection.activate(self.serving, previous)
        return retired

    def not_serving(self) -> dict[int, Health]:
        """What the index says of each version number that does not serve."""
        found = {number: Health(Readiness.UNAVAILABLE, reason) for number, reason in self._ended.items()}
        for version in self.in_state(*RETIRED):
            found[version.number] = Health(Readiness.UNLOADING)
        if not self.serving:
            if self.failure:
                # The fault is why no version serves now, whatever took each out of service before.
                found = {number: Health(health.state, self.failure) for number, health in found.items()}
            for version in self.in_state(*UNPUBLISHED):
                found[version.number] = Health(Readiness.LOADING)
        return {number: health for number, health in found.items() if number not in self.serving}

    @property
    def is_vacant(self) -> bool:
        """Whether it holds nothing, and nothing will be loaded for it unless someone asks again."""
        return not (self.versions or self.scratch or self.loads_queued or self.changing) and (
            self.demanded or not self.wanted
        )
