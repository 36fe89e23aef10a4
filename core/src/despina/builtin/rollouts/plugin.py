"""The hooks of rollouts. Each change is a load of the model, so one that fails changes nothing."""

import dataclasses
from collections.abc import Callable, Iterable

from despina.builtin.rollouts import calls
from despina.builtin.rollouts.rollout import Rollout, check_version
from despina.builtin.rollouts.selection import Change, RolloutSelection, select
from despina.plugins import hookimpl
from despina.plugins.endpoints import Endpoint
from despina.plugins.engine import Engine, ModelRecord, ModelVersion, VersionQuestion, VersionSelection, renaming
from despina.plugins.errors import InvalidArgument, NotFound, Unavailable, error_for, quote
from despina.plugins.gateway import ModelMetadata, Request


@hookimpl
def despina_endpoints() -> Iterable[Endpoint]:
    return calls.ENDPOINTS


@hookimpl
def despina_select_versions(question: VersionQuestion) -> VersionSelection | None:
    return select(question)


@hookimpl
def despina_configure(engine: Engine) -> object:
    return _Rollouts(engine)


class _Rollouts:
    """Answers the control calls. A model's rollout itself is kept in its `RolloutSelection`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        engine.handle(calls.RolloutStatus, lambda call: self._status(call.model))
        engine.handle(
            calls.StageVersion,
            lambda call: self._change(call, lambda now: now.stage(call.version, call.share, call.mirror)),
        )
        engine.handle(calls.PromoteVersion, lambda call: self._change(call, lambda now: now.promote(call.version)))
        engine.handle(calls.RollBackVersion, lambda call: self._change(call, lambda now: now.roll_back(call.version)))
        engine.handle(calls.ClearRollout, lambda call: self._change(call, lambda now: None))

    @hookimpl
    def despina_intercept(
        self, model: ModelVersion, next: Callable[[Request], None]
    ) -> Callable[[Request], None] | None:
        selection = self._engine.registry.records[model.key].selection
        canary = selection.canary if isinstance(selection, RolloutSelection) else None
        if canary is None or canary.live is not model or not canary.mirror:
            return None
        return canary.mirroring(next)

    async def _record(self, name: str) -> ModelRecord:
        registry = self._engine.registry
        if all(record.live is None for record in registry.named(name)):
            await self._engine.call(ModelMetadata(name))  # This loads the model on demand, or says why it is unknown.
        record = registry.record(name)
        if record is None or record.live is None:
            raise NotFound(f"Request for unknown model: {quote(name)}")
        return record

    async def _status(self, name: str) -> calls.Status:
        record = await self._record(name)
        assert record.live is not None
        selection = record.selection
        rollout, kept, canary = Rollout(record.live), "none", None
        if isinstance(selection, RolloutSelection) and selection.rollout is not None:
            rollout, canary = selection.rollout, selection.canary
            kept = "repository" if rollout == selection.stored else "memory"
        status = {
            "name": record.name,
            **dataclasses.asdict(rollout),
            "versions": sorted(record.serving),
            "kept": kept,
            "mirrored": dict(canary.mirrored) if canary else {"sent": 0, "failed": 0, "skipped": 0},
        }
        if canary and (change := renaming(canary.live, canary.staged)):
            status["warning"] = f"version {canary.staged.version} differs from the live one: {change}"
        return status

    async def _change(
        self,
        call: calls.StageVersion | calls.PromoteVersion | calls.RollBackVersion | calls.ClearRollout,
        change: Callable[[Rollout], Rollout | None],
    ) -> calls.Status:
        models = self._engine.models
        if self._engine.stopping:
            raise Unavailable("Server is stopping")
        if self._engine.repository.model_control_mode == "none":
            raise Unavailable("changing a rollout needs --model-control-mode=explicit or --model-control-mode=poll")
        if not isinstance(call, calls.ClearRollout) and call.version is not None:
            check_version("version", call.version)
        record = await self._record(call.model)

        def apply(rollout: Rollout | None) -> Rollout | None:
            if record.live is None:
                raise InvalidArgument("it has been unloaded")
            return change(rollout or Rollout(record.live))

        operation = models.operation("missing")
        requests = [each for each in await models.resolve(operation, record.name) if each.key == record.key]
        if not requests:
            raise InvalidArgument(f"cannot change the rollout of '{record.name}': its folder has gone")
        # Kept by default: else a restart would make the highest version live, even one that was withdrawn.
        request = requests[0]._replace(change=Change(apply, persist=call.persist is not False))
        if error := (await models.load(operation, [request])).get(record.key):
            cause = error.message.removeprefix(f"failed to load '{record.name}', ")
            raise error_for(error.code, f"cannot change the rollout of '{record.name}': {cause}")
        return await self._status(record.key)
