"""Keeps loads moving when a model calls others while it loads, or waits for a load while it runs."""

import logging
from collections.abc import Collection, Iterator

from despina.base.errors import Error
from despina.base.records import Request
from despina.builtin.on_demand.loading import PendingRequests
from despina.engine.execution.deadlocks import LoadWait, waits_of
from despina.engine.execution.inner_calls import InnerCalls
from despina.engine.execution.instance import Instance
from despina.engine.models.registry import ModelRecord, ModelRegistry

log = logging.getLogger("despina")


def check_loads(registry: ModelRegistry, callers: Collection[InnerCalls]) -> list[LoadWait]:
    """Returns which instances wait for which others to load, since the calls of those may lead back to them."""
    _check_lobbies(registry, callers)
    # One that has had trouble is restarting, and no load waits for it.
    starting = [each.instance for each in callers if not (each.instance.working or each.instance.trouble)]
    wanted = _wanted_by(starting)
    waits = []
    for caller in callers:
        for entry in _in_progress(registry, list(_awaited(caller))):
            waits += [LoadWait(caller.instance, each) for each in starting if each.model_name == entry.name]
            # It may be queueing for the slot of a load whose warm-up waits for this caller.
            if caller.instance in wanted:
                entry.needed.set()
    return waits


def _wanted_by(starting: list[Instance]) -> set[Instance]:
    """The instances that these wait for, directly or through others."""
    found: set[Instance] = set()
    callers = list(starting)
    while callers:
        caller = callers.pop()
        more = {each for wait in waits_of(caller.calls, any_time=not caller.working) for each in wait.candidates}
        callers += more - found
        found |= more
    return found


def _awaited(caller: InnerCalls) -> Iterator[str]:
    """The models for whose loads its running batch, or its start, may be waiting."""
    calls = [(request.model, call.batch) for request, call in caller.open.items() if isinstance(request.owner, PendingRequests)]
    for name, batch in (*calls, *caller.asking.values()):
        if not caller.instance.working or (batch and batch is caller.instance.batch):
            yield name


def _in_progress(registry: ModelRegistry, names: list[str]) -> set[ModelRecord]:
    """The loads of these models that are under way, and those of their members."""
    found: set[ModelRecord] = set()
    while names:
        for entry in registry.named(names.pop()):
            if entry not in found and entry.lock.locked():
                found.add(entry)
                names += entry.awaits
    return found


def _check_lobbies(registry: ModelRegistry, callers: Collection[InnerCalls]) -> None:
    """Hurry each load that another one waits for, and fail a call by which a load waits for itself."""
    calls: dict[ModelRecord, list[Request]] = {}
    for caller in callers:
        for entry in () if caller.instance.working else registry.named(caller.instance.model_name):
            if entry.lock.locked():
                calls.setdefault(entry, []).extend(_in_lobbies(caller, set()))
    for entry, requests in calls.items():
        for request in requests:
            needed = _loads_for(request, registry, calls)
            for other in needed:
                other.needed.set()
            if entry in needed and isinstance(request.owner, PendingRequests):
                error = Error(
                    f"deadlock: this call waits for model '{request.model}' to load, and that load waits for the call, "
                    f"which model '{entry.name}' needs to start or to warm up"
                )
                log.error("%s", error.message)
                request.owner.refuse(request, error)
                return


def _in_lobbies(caller: InnerCalls, seen: set[InnerCalls]) -> Iterator[Request]:
    """The calls that wait for a load and hold up this caller: its own, and those of the instances that it needs."""
    seen = seen | {caller}
    yield from (request for request in caller.open if isinstance(request.owner, PendingRequests))
    for wait in waits_of(caller, any_time=not caller.instance.working):
        held_up = [[] if each.calls in seen else list(_in_lobbies(each.calls, seen)) for each in wait.candidates]
        if all(held_up):
            yield from dict.fromkeys(request for requests in held_up for request in requests)


def _loads_for(request: Request, registry: ModelRegistry, calls: dict[ModelRecord, list[Request]]) -> set[ModelRecord]:
    """The loads in progress that must end before a request can leave its lobby."""
    found: set[ModelRecord] = set()
    names = [request.model]
    while names:
        for entry in registry.named(names.pop()):
            if entry not in found and not entry.serving and entry.lock.locked():
                found.add(entry)
                names += [*entry.awaits, *(call.model for call in calls.get(entry, ()))]
    return found
