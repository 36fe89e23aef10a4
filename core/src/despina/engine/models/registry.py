"""The record of every model, and the route from a request's model name to the version that answers it."""

from collections.abc import Callable, Collection, Iterator

from despina.base.errors import InvalidArgument, NotFound, quote, suggest
from despina.base.records import Request
from despina.base.tasks import Signal
from despina.engine.execution.model_version import Health, ModelVersion, Readiness
from despina.engine.models.selection import VersionSelection
from despina.engine.models.states import LoadedVersion, ModelRecord

NO_VERSION = ("", "-1")
"""What a request's version is when it names none."""

_SUGGESTIONS = 100  # Comparing names is slow, and any client can ask for one that does not exist.


class ModelRegistry:
    """Owns the records and the table of routes. Iterating over it gives every version that serves.

    The engine and ensembles call `route` for each request. Only `ModelManager` and its helpers change it.
    """

    def __init__(self, on_publish: Callable[[ModelRecord], None] = lambda record: None) -> None:
        self.records: dict[str, ModelRecord] = {}
        """By key."""
        self.ensembles: set[ModelRecord] = set()
        self.changes = Signal()
        """Notified when a load or an unload ends, when a load becomes `needed`, and when a version has closed."""
        self._on_publish = on_publish
        self._by_name: dict[str, list[ModelRecord]] = {}
        self._routes: dict[tuple[str, str], ModelVersion] = {}
        """By the name and version in a request, for each pair that always means the same version."""

    def __iter__(self) -> Iterator[ModelVersion]:
        for _, record in sorted(self.records.items()):
            yield from (model for _, model in sorted(record.serving.items()))

    def add(self, key: str, name: str, namespace: str) -> ModelRecord:
        """The record under that key, which is made if there is none."""
        if key not in self.records:
            self.records[key] = ModelRecord(key, name, namespace)
            self._by_name.setdefault(name, []).append(self.records[key])
        return self.records[key]

    def forget(self, record: ModelRecord) -> None:
        """Drop a vacant record."""
        del self.records[record.key]
        self.ensembles.discard(record)
        self._by_name[record.name].remove(record)
        if not self._by_name[record.name]:
            del self._by_name[record.name]

    def named(self, name: str) -> list[ModelRecord]:
        """All that a name, or a key, can mean. With namespacing, several repositories may have a model of one name."""
        return self._by_name.get(name) or ([self.records[name]] if name in self.records else [])

    def record(self, name: str) -> ModelRecord | None:
        """The one that a request for this name means."""
        namesakes = self.named(name)
        serving = [record for record in namesakes if record.serving]
        if len(serving) > 1:
            raise InvalidArgument(
                f"There are {len(serving)} identifiers of model '{name}' in global map, model namespace must be "
                "provided to resolve ambiguity. Call it through an ensemble in its own repository, or rename one"
            )
        return next(iter(serving or namesakes), None)

    def serves(self, key: str) -> bool:
        return key in self.records and bool(self.records[key].serving)

    def ensembles_using(self, member: ModelRecord) -> list[ModelRecord]:
        """Those that serve with it as a step, or are loading and wait for it."""
        key = member.key
        return [
            each for each in self.ensembles if key in each.awaited_members or (each.serving and key in each.members)
        ]

    def publish(
        self, record: ModelRecord, versions: Collection[LoadedVersion], selection: VersionSelection | None, reason: str
    ) -> list[LoadedVersion]:
        """`ModelRecord.publish`, with the routes changed in the same step."""
        for route, _ in self._routes_of(record.name):
            self._routes.pop(route, None)
        retired = record.publish(versions, selection, reason)
        self._routes.update(self._routes_of(record.name))
        self._on_publish(record)
        return retired

    def _routes_of(self, name: str) -> Iterator[tuple[tuple[str, str], ModelVersion]]:
        namesakes = [record for record in self._by_name.get(name, ()) if record.serving]
        for record in namesakes:
            assert record.selection is not None
            for alias in (record.key, name) if len(namesakes) == 1 else (record.key,):
                for number, model in record.serving.items():
                    yield (alias, str(number)), model
                # A model with a router is left out of the table, so that no other model pays for its choice.
                if record.selection.router is None:
                    yield (alias, ""), record.serving[record.selection.live]

    def route(self, request: Request) -> ModelVersion:
        """The version that a request goes to. A sequence ends on the one that it started on, even after a reload."""
        model = self._routes.get((request.model, request.version)) or self._route_slowly(request)
        if request.sequence_id and not request.sequence_start and not model.holds_sequence(request.sequence_id):
            return self._holder_of_sequence(request) or model
        return model

    def fixed_route(self, name: str, version: str) -> ModelVersion | None:
        """The version that these always mean, if there is one. Any thread may ask."""
        return self._routes.get((name, version))

    def _route_slowly(self, request: Request) -> ModelVersion:
        if (router := self._router(request.model, request.version)) is not None:
            return router(request)
        try:
            return self.find(request.model, request.version)
        except NotFound:
            if request.sequence_id and not request.sequence_start and (holder := self._holder_of_sequence(request)):
                return holder
            raise

    def _router(self, name: str, version: str) -> Callable[[Request], ModelVersion] | None:
        record = self.record(name)
        if version in NO_VERSION and record is not None and record.selection is not None:
            return record.selection.router
        return None

    def varies(self, name: str, version: str = "") -> bool:
        """Whether two requests for this name and version may be answered by different versions."""
        return self._router(name, version) is not None

    def _holder_of_sequence(self, request: Request) -> ModelVersion | None:
        for record in self.named(request.model):
            for model in (*record.serving.values(), *reversed(record.retiring())):
                if request.version in (*NO_VERSION, model.version) and model.holds_sequence(request.sequence_id):
                    return model
        return None

    def find(self, name: str, version: str = "") -> ModelVersion:
        """That version or, with none named, the live one. Raises if it does not serve."""
        if version not in NO_VERSION and not (version.isascii() and version.isdecimal() and len(version) < 20):
            raise InvalidArgument(f"failed to get model version from specified version string {quote(version)}")
        unknown = f"Request for unknown model: {quote(name, 260)}"
        record = self.record(name)
        if record is None:
            raise NotFound(f"{unknown} is not found{suggest(name, self._names_like(name))}")
        if not record.serving:
            reasons = [health.reason or health.state.name.lower() for health in record.not_serving().values()]
            raise NotFound(f"{unknown} has no available versions: {record.failure or next(iter(reasons), 'loading')}")
        number = record.live if version in NO_VERSION else int(version)
        if number is None or number not in record.serving:
            served = ", ".join(map(str, sorted(record.serving)))
            raise NotFound(f"{unknown} version {version} is not found; it serves {served}")
        return record.serving[number]

    def _names_like(self, name: str) -> list[str]:
        names = [record.name for record in self.records.values() if record.serving]
        if len(names) > _SUGGESTIONS:
            names = [each for each in names if abs(len(each) - len(name)) < 3 and each[:2] == name[:2]]
        return names[:_SUGGESTIONS]


async def index_rows(record: ModelRecord) -> list[dict[str, str]]:
    """A model's rows in the repository index."""
    states = record.not_serving()
    for number, model in list(record.serving.items()):
        states[number] = await model.health()
        if record.failure and not states[number].reason:
            states[number] = Health(states[number].state, f"the last reload failed: {record.failure}")
    rows = []
    for number, (state, reason) in sorted(states.items()):
        rows.append({"name": record.name, "version": str(number), "state": state.name})
        if reason:
            rows[-1]["reason"] = reason
    if not rows and record.failure:
        return [{"name": record.name, "state": Readiness.UNAVAILABLE.name, "reason": record.failure}]
    return rows or [{"name": record.name}]
