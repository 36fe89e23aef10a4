"""Finds calls between models that can never get an instance, and fails one of them so that the rest go on."""

import logging
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from despina.base.errors import Error
from despina.base.gateway import pause
from despina.base.records import Request
from despina.base.timers import Clock, Timer
from despina.engine.execution.backend_model import BackendModel
from despina.engine.execution.ensemble import Ensemble
from despina.engine.execution.instance import Instance

log = logging.getLogger("despina")

_PERIOD = 0.05  # Seconds between checks.

# How many checks in a row must find a cycle. A call from another thread of a model need not be holding up its
# `execute`, so it gets longer.
_CHECKS_IF_CERTAIN, _CHECKS_IF_UNCERTAIN = 2, 40


class _Wait(NamedTuple):
    """`caller` waits for `request`, which `model` has queued or is running."""

    caller: Instance
    request: Request
    model: BackendModel
    certain: bool

    @property
    def running(self) -> bool:
        return self.request.instance is not None and self.request in self.request.instance.batch

    @property
    def candidates(self) -> list[Instance]:
        """The instances that could answer the request."""
        if self.request.instance is not None:
            return [self.request.instance]
        only = self.model.scheduler.instance_of(self.request)
        return [each for each in self.model.instances if only in (None, each.index) and not each.out_of_service]


class LoadWait(NamedTuple):
    """A running batch waits for a load, which cannot end before `starting` has started and warmed up."""

    caller: Instance
    starting: Instance


class DeadlockDetector:
    """Checks on a timer, and only while some model has a call open, so that a call pays nothing for it."""

    def __init__(self, check_loads: Callable[[Collection[Instance]], list[LoadWait]], clock: Clock) -> None:
        self._check_loads = check_loads
        self._timer = Timer(self._check, clock)
        self._callers: set[Instance] = set()
        self._sightings: dict[Request, int] = {}
        """For each call that is part of a cycle, how many checks in a row have found it there."""

    def watch(self, caller: Instance) -> None:
        if not self._callers:
            self._timer.start(_PERIOD)
        self._callers.add(caller)

    def _check(self) -> None:
        self._callers = {caller for caller in self._callers if caller.calls.open or caller.calls.awaiting_loads}
        if self._callers:
            self._timer.start(_PERIOD)
        loads = self._check_loads(self._callers)
        for caller in self._callers:
            _unblock_streams(caller)
        starting = {load.starting for load in loads}
        waits = [wait for each in self._callers for wait in waits_of(each, any_time=each in starting)]
        cyclic = _in_cycles(waits, loads)
        self._sightings = {wait.request: self._sightings.get(wait.request, 0) + 1 for wait in cyclic}
        # Nothing tells which of a model's threads has asked for a load, so a cycle through one is never certain.
        certain = all(wait.certain and wait.caller not in starting for wait in cyclic)
        needed = _CHECKS_IF_CERTAIN if certain else _CHECKS_IF_UNCERTAIN
        proven = [wait for wait in cyclic if self._sightings[wait.request] >= needed and not wait.running]
        if proven:
            wait = max(proven, key=lambda wait: wait.request.arrived)
            _break(wait, wait.caller in starting)


def waits_of(caller: Instance, *, any_time: bool = False) -> Iterator[_Wait]:
    """What its running batch waits for or, with `any_time`, all of its calls."""
    for request, call in caller.calls.open.items():
        if any_time or (call.batch and call.batch is caller.batch):
            for leaf, model in _leaves(request):
                # A stream that has outlived its batch needs no instance.
                if _queued(leaf) or leaf in leaf.instance.batch:
                    yield _Wait(caller, leaf, model, call.certain)


def _queued(request: Request) -> bool:
    return request.instance is None or request in request.instance.ahead


def _unblock_streams(caller: Instance) -> None:
    """Let a stream run ahead of its reader while it holds an instance for which that same reader is waiting."""
    if paused := [request for request in caller.calls.open if request.paused]:
        wanted = {model for request in caller.calls.open for leaf, model in _leaves(request) if _queued(leaf)}
        for request in paused:
            if any(
                model in wanted and not _queued(leaf) and leaf in leaf.instance.batch
                for leaf, model in _leaves(request)
            ):
                pause(request, False)


def _leaves(request: Request) -> Iterator[tuple[Request, BackendModel]]:
    """The request itself or, for one to an ensemble, those of its steps, each with the model that has it."""
    if isinstance(request.owner, Ensemble):
        for step in request.owner.steps_of(request):
            yield from _leaves(step)
    elif isinstance(request.owner, BackendModel):
        yield request, request.owner


def _blockers(wait: _Wait, stuck: set[Instance]) -> set[Instance]:
    """The stuck instances that keep a call waiting. None, if any other could serve it."""
    blockers: set[Instance] = set()
    for instance in wait.candidates:
        if instance in stuck:
            blockers.add(instance)
        elif wait.model.limiter is not None and wait.model.limiter.starves(instance, stuck):
            blockers |= stuck
        else:
            return set()
    return blockers


def _in_cycles(waits: list[_Wait], loads: list[LoadWait]) -> list[_Wait]:
    def held_by(stuck: set[Instance]) -> set[Instance]:
        held = {wait.caller for wait in waits if _blockers(wait, stuck)}
        return held | {load.caller for load in loads if load.starting in stuck}

    # Suppose every caller stuck, then let go of those that could be served, until none can.
    stuck = {wait.caller for wait in waits} | {load.caller for load in loads}
    while (still := held_by(stuck)) != stuck:
        stuck = still
    edges: dict[Instance, set[Instance]] = {instance: set() for instance in stuck}
    for load in loads:
        if load.starting in stuck:
            edges[load.caller].add(load.starting)
    for wait in waits:
        if wait.caller in stuck:
            edges[wait.caller] |= _blockers(wait, stuck)
    # A call that merely queues behind a cycle is served once that is broken.
    return [wait for wait in waits if wait.caller in _reachable(_blockers(wait, stuck), edges)]


def _reachable(start: set[Instance], edges: dict[Instance, set[Instance]]) -> set[Instance]:
    found = set(start)
    while more := set().union(*(edges[instance] for instance in found)) - found:
        found |= more
    return found


def _break(wait: _Wait, starting: bool) -> None:
    when, what = (" as it starts or warms up", "its load") if starting else ("", "this one")
    error = Error(
        f"deadlock: model '{wait.caller.model_name}' calls '{wait.model.name}'{when}, whose instances, or the "
        f"resources that they need, are all held by calls that wait for {what}; add instances of '{wait.model.name}' "
        "or break the cycle"
    )
    log.error("%s", error.message)
    wait.model.fail(wait.request, error, "OTHER")
    wait.model.cancel(wait.request)
