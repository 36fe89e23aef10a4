"""Keeps loads moving when a model calls others while it loads, or waits for a load while it runs.

A load that another load waits for must not queue for a loading slot or for memory, since the other may hold them. Such
a load is marked as `needed`. A load that waits for itself can never end, so the call that closes the circle fails.
"""

import logging
from collections.abc import Collection, Iterator

from despina.base.errors import Error
from despina.base.records import Request
from despina.engine.execution.deadlocks import LoadWait, waits_of
from despina.engine.execution.instance import Instance
from despina.engine.execution.pending import PendingRequests
from despina.engine.models.registry import ModelRegistry
from despina.engine.models.states import ModelRecord

log = logging.getLogger("despina")


def check_loads(registry: ModelRegistry, callers: Collection[Instance]) -> list[LoadWait]:
    """Returns which instances wait for which others to load, since the calls of those may lead back to them."""
    _check_pending_calls(registry, callers)
    # An instance that has had trouble is restarting, and no load waits for it.
    starting = [each for each in callers if not (each.working or each.trouble)]
    holding_up_loads = _awaited_by(starting)
    waits = []
    for caller in callers:
        for record in _loads_in_progress(registry, list(_awaited_models(caller))):
            waits += [LoadWait(caller, each) for each in starting if each.model_name == record.name]
            if caller in holding_up_loads:
                _mark_needed(record, registry)
    return waits


def _mark_needed(record: ModelRecord, registry: ModelRegistry) -> None:
    if not record.needed.is_set():
        record.needed.set()
        registry.changes.notify()


def _awaited_by(starting: list[Instance]) -> set[Instance]:
    """The instances that these wait for, directly or through others."""
    found: set[Instance] = set()
    callers = list(starting)
    while callers:
        caller = callers.pop()
        more = {each for wait in waits_of(caller, any_time=not caller.working) for each in wait.candidates}
        callers += more - found
        found |= more
    return found


def _awaited_models(caller: Instance) -> Iterator[str]:
    """The models for whose loads its running batch, or its start, may be waiting."""
    calls = [(request.model, call.batch) for request, call in caller.calls.open.items() if _is_pending(request)]
    for name, batch in (*calls, *caller.calls.awaiting_loads.values()):
        if not caller.working or (batch and batch is caller.batch):
            yield name


def _is_pending(request: Request) -> bool:
    return isinstance(request.owner, PendingRequests)


def _loads_in_progress(registry: ModelRegistry, names: list[str]) -> set[ModelRecord]:
    """Those of these models, and of their members."""
    found: set[ModelRecord] = set()
    while names:
        for record in registry.named(names.pop()):
            if record not in found and record.changing:
                found.add(record)
                names += record.awaited_members
    return found


def _check_pending_calls(registry: ModelRegistry, callers: Collection[Instance]) -> None:
    """For the calls of loading models that themselves wait for a load."""
    calls: dict[ModelRecord, list[Request]] = {}
    for caller in callers:
        if not caller.working:
            for record in registry.named(caller.model_name):
                if record.changing:
                    calls.setdefault(record, []).extend(_pending_calls(caller, set()))
    for record, requests in calls.items():
        for request in requests:
            needed = _loads_before(request, registry, calls)
            for other in needed:
                _mark_needed(other, registry)
            if record in needed and isinstance(request.owner, PendingRequests):
                error = Error(
                    f"deadlock: this call waits for model '{request.model}' to load, and that load waits for the call, "
                    f"which model '{record.name}' needs to start or to warm up"
                )
                log.error("%s", error.message)
                request.owner.refuse(request, error)
                return


def _pending_calls(caller: Instance, seen: set[Instance]) -> Iterator[Request]:
    """The calls that wait for a load and hold up this caller: its own, and those of the instances that it needs."""
    seen = seen | {caller}
    yield from filter(_is_pending, caller.calls.open)
    for wait in waits_of(caller, any_time=not caller.working):
        held_up = [[] if each in seen else list(_pending_calls(each, seen)) for each in wait.candidates]
        if all(held_up):
            yield from dict.fromkeys(request for requests in held_up for request in requests)


def _loads_before(
    request: Request, registry: ModelRegistry, calls: dict[ModelRecord, list[Request]]
) -> set[ModelRecord]:
    """The loads in progress that must end before a pending request can go to its model."""
    found: set[ModelRecord] = set()
    names = [request.model]
    while names:
        for record in registry.named(names.pop()):
            if record not in found and not record.serving and record.changing:
                found.add(record)
                names += [*record.awaited_members, *(call.model for call in calls.get(record, ()))]
    return found
