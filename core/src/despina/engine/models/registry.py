"""Which versions of which models are being served, and what became of the others."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from despina.base.errors import InvalidArgument, NotFound, quote, suggest
from despina.base.records import Request
from despina.builtin.rollouts.canary import LATEST, Canary
from despina.builtin.rollouts.rollout import Rollout
from despina.engine.execution.model_version import ModelVersion
from despina.engine.models.overrides import Override
from despina.engine.models.snapshot import Choice, Reading
from despina.repository.files import Stamp

if TYPE_CHECKING:
    from despina.engine.models.transaction import Copy

_SUGGESTIONS = 100  # Comparing names is slow, and any client can ask for one that does not exist.


@dataclass(eq=False)
class ModelRecord:
    """All that is known of one model."""

    key: str
    """Its name or, with namespacing, `REPOSITORY::NAME`."""
    name: str
    namespace: str = ""
    serving: dict[int, ModelVersion] = field(default_factory=dict)
    live: int | None = None
    """The version that answers when none is named, or that last did."""
    copies: dict[int, "Copy"] = field(default_factory=dict)
    """How each serving version was built."""
    others: dict[int, tuple[str, str]] = field(default_factory=dict)
    """The state and reason of versions that do not serve."""
    retiring: list[ModelVersion] = field(default_factory=list)
    failure: str = ""
    """Why the last load failed."""

    wanted: bool = False
    """Asked for, and not unloaded since. An ensemble that lost a member is still wanted."""
    implicit: bool = True
    """Loaded only as a step of an ensemble."""
    demanded: bool = False
    """Last loaded because a request came for it."""
    members: frozenset[str] = frozenset()
    awaits: frozenset[str] = frozenset()
    """The members that its load in progress needs."""

    override: Override | None = None
    choice: Choice | None = None
    rollout: Rollout | None = None
    trial: Canary | None = None
    reading: Reading | None = None
    """An ensemble's last, from which it is wired again when a member changes."""
    stamp: Stamp | None = None
    """Its files at the last load, whether or not that succeeded."""
    scratch: set[Path] = field(default_factory=set)
    """Temporary copies of its folder."""
    returning: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while what it wrote in them goes to the repository. Not `lock`, which marks a model as changing."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    needed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set while another load waits for its load, and might hold the slot or the memory that this one is waiting for."""
    changed: int = 0
    """When its last load ended, on the monotonic clock."""


class ModelRegistry:
    def __init__(self) -> None:
        self.entries: dict[str, ModelRecord] = {}
        self.ensembles: set[ModelRecord] = set()
        self.observers: list[Callable[[ModelVersion], None]] = []
        """Each is called once with every new model, before its first request."""
        self._namesakes: dict[str, list[ModelRecord]] = {}
        self._routes: dict[tuple[str, str], ModelVersion] = {}

    def __iter__(self) -> Iterator[ModelVersion]:
        for _, entry in sorted(self.entries.items()):
            yield from (model for _, model in sorted(entry.serving.items()))

    def enter(self, key: str, name: str, namespace: str) -> ModelRecord:
        if key not in self.entries:
            self.entries[key] = ModelRecord(key, name, namespace)
            self._namesakes.setdefault(name, []).append(self.entries[key])
        return self.entries[key]

    def named(self, name: str) -> list[ModelRecord]:
        """All that a name, or a key, can mean."""
        return self._namesakes.get(name) or ([self.entries[name]] if name in self.entries else [])

    def entry(self, name: str) -> ModelRecord | None:
        namesakes = self.named(name)
        serving = [entry for entry in namesakes if entry.serving]
        if len(serving) > 1:
            raise InvalidArgument(
                f"There are {len(serving)} identifiers of model '{name}' in global map, model namespace must be "
                "provided to resolve ambiguity. Call it through an ensemble in its own repository, or rename one"
            )
        return next(iter(serving or namesakes), None)

    def users(self, entry: ModelRecord) -> list[ModelRecord]:
        """The ensembles that need it now."""
        key = entry.key
        return [user for user in self.ensembles if key in user.awaits or (user.serving and key in user.members)]

    def publish(self, entry: ModelRecord, serving: dict[int, ModelVersion]) -> None:
        """LoadTransaction all of a model's versions at once, and put `entry.rollout` into effect."""
        namesakes = self._namesakes[entry.name]
        for each in namesakes:
            for route in itertools.product((each.key, each.name), ("", *map(str, each.serving))):
                self._routes.pop(route, None)
        entry.serving = serving
        if serving:
            entry.live = max(serving) if entry.rollout is None else entry.rollout.live
        entry.trial = Canary.follow(entry.trial, entry.rollout, serving)
        namesakes = [each for each in namesakes if each.serving]
        for each in namesakes:
            for name in (each.key, each.name) if len(namesakes) == 1 else (each.key,):
                for version, model in each.serving.items():
                    self._routes[name, str(version)] = model
                    # Traffic that is shared has no fixed route, so that no other model pays for the choice.
                    if version == each.live and not (each.trial and each.trial.share):
                        self._routes[name, ""] = model

    def route(self, request: Request) -> ModelVersion:
        model = self._routes.get((request.model, request.version)) or self._choose(request)
        if request.sequence_id and not request.sequence_start and not model.holds_sequence(request.sequence_id):
            return self._holder(request) or model
        return model

    def _choose(self, request: Request) -> ModelVersion:
        entry = self.entry(request.model)
        if entry is not None and entry.trial is not None and request.version in LATEST:
            return entry.trial.choose(request)
        try:
            return self.find(request.model, request.version)
        except NotFound:
            if request.sequence_id and not request.sequence_start and (holder := self._holder(request)):
                return holder
            raise

    def _holder(self, request: Request) -> ModelVersion | None:
        """A sequence ends on the copy that it started on."""
        for entry in self.named(request.model):
            for model in (*entry.serving.values(), *reversed(entry.retiring)):
                if request.version in (*LATEST, model.version) and model.holds_sequence(request.sequence_id):
                    return model
        return None

    def find(self, name: str, version: str = "") -> ModelVersion:
        if version not in LATEST and not (version.isascii() and version.isdecimal() and len(version) < 20):
            raise InvalidArgument(f"failed to get model version from specified version string {quote(version)}")
        unknown = f"Request for unknown model: {quote(name, 260)}"
        entry = self.entry(name)
        if entry is None:
            raise NotFound(f"{unknown} is not found{suggest(name, self._near(name))}")
        if not entry.serving:
            reasons = [reason or state.lower() for state, reason in entry.others.values()]
            raise NotFound(f"{unknown} has no available versions: {entry.failure or next(iter(reasons), 'loading')}")
        number = entry.live if version in LATEST else int(version)
        if number is None or number not in entry.serving:
            served = ", ".join(map(str, sorted(entry.serving)))
            raise NotFound(f"{unknown} version {version} is not found; it serves {served}")
        return entry.serving[number]

    def answering(self, name: str, version: str = "") -> list[ModelVersion]:
        """Every copy that a new request could go to."""
        found, entry = self.find(name, version), self.entry(name)
        trial = entry.trial if entry is not None and version in LATEST else None
        return [found, trial.staged] if trial is not None and trial.share else [found]

    def _near(self, name: str) -> list[str]:
        names = [entry.name for entry in self.entries.values() if entry.serving]
        if len(names) > _SUGGESTIONS:
            names = [each for each in names if abs(len(each) - len(name)) < 3 and each[:2] == name[:2]]
        return names[:_SUGGESTIONS]

    async def rows(self, entry: ModelRecord) -> list[dict[str, str]]:
        """A model's rows in the repository index."""
        name, states = entry.name, dict(entry.others)
        if entry.failure and not entry.serving:
            # The fault is why no version serves now, whatever took each out of service before.
            states |= {version: (state, entry.failure) for version, (state, _) in states.items() if state != "LOADING"}
        for version, model in list(entry.serving.items()):
            state, reason = await model.health()
            states[version] = (state, reason or (entry.failure and f"the last reload failed: {entry.failure}"))
        rows = [
            {"name": name, "version": str(version), "state": state, **({"reason": reason} if reason else {})}
            for version, (state, reason) in sorted(states.items())
        ]
        return rows or [{"name": name, **({"state": "UNAVAILABLE", "reason": entry.failure} if entry.failure else {})}]
