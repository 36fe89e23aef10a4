"""Finds instances that are stuck, and ends the work that nobody waits for. docs/operating/hangs.md states the rules."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from despina.base.records import Request, Response
from despina.base.timers import SECOND, Clock, Timer
from despina.engine.statistics.counters import Statistics
from despina.ipc.previews import awaits_earlier_step

log = logging.getLogger("despina")

_TIMES_THE_LONGEST = 10  # Work is stuck when it has taken this many times as long as any before it.
_WITHOUT_HISTORY = 6  # Times the hang timeout, for a model's first work, which may compile or download something.
_MOST_DOUBLINGS = 3
_CHECKS_PER_TIMEOUT = 10


@dataclass
class History:
    """The longest that one load of a version has taken to succeed, in nanoseconds, or 0 if it never has."""

    batch: int = 0
    open_request: int = 0
    """For a request that outlived its batch, as a stream or an async model's request does."""
    start: int = 0
    kills: int = 0
    """How often work was ended. Each time doubles the limits, so that work which is merely slow can succeed."""


class Watched(Protocol):
    """What a `HangWatch` reads of its `Instance`, and asks of it."""

    name: str
    model_name: str
    batch: list[Request]
    batch_started: int
    open: set[Request]

    @property
    def awaits_other_models(self) -> bool: ...

    def end_hang(self, reason: str) -> bool: ...

    def give_up(self, request: Request) -> None: ...

    def still_stuck(self) -> None: ...


class HangDetector:
    """Owns an engine's one slow timer, which checks the instances that have had work since it last fired."""

    def __init__(self, timeout: float, clock: Clock) -> None:
        """`timeout` is the fewest seconds after which work counts as stuck. With 0, none ever does."""
        self.timeout = timeout
        self._clock = clock
        self._timer = Timer(self._check, clock)
        self._watches: set[HangWatch] = set()

    def limit(self, longest: int, kills: int = 0) -> float:
        """The seconds after which work is stuck, if such work has taken `longest` nanoseconds at most."""
        if not longest:
            usual = _WITHOUT_HISTORY * self.timeout
        else:
            usual = max(self.timeout, _TIMES_THE_LONGEST * longest / SECOND)
        return usual * (1 << min(kills, _MOST_DOUBLINGS))

    def add(self, watch: "HangWatch") -> None:
        if self.timeout:
            self._watches.add(watch)
            if self._timer.when is None:
                self._timer.start(self.timeout / _CHECKS_PER_TIMEOUT)

    def remove(self, watch: "HangWatch") -> None:
        self._watches.discard(watch)
        if not self._watches:
            self._timer.cancel()

    def _check(self) -> None:
        self._timer.start(self.timeout / _CHECKS_PER_TIMEOUT)
        now = self._clock.now()
        for watch in list(self._watches):
            watch.check(now)


class HangWatch:
    """Judges one instance. A batch pays for it only by setting `progressed`, and by a look at `running`."""

    def __init__(self, instance: Watched, detector: HangDetector, history: History, statistics: Statistics) -> None:
        self._instance = instance
        self._detector = detector
        self._history = history
        self._statistics = statistics
        self.running = False
        self.progressed = False
        """Whether, since the last check, a request has ended or a client has had a response."""
        self.stuck = ""
        """What the index says of the instance while it is stuck."""
        self._paused_at = 0
        """When it was last seen waiting for a slow reader. Such time says nothing about the model."""
        self._progress_at = self._none_open_at = self._awaited_at = 0
        self._cancelled_at: dict[Request, int] = {}
        """For each open request that has been cancelled, when that was first seen."""
        self._left_hanging = False
        """Whether requests were given up while it was stuck, and it has shown no life since."""

    def start(self, now: int) -> None:
        self.running, self._none_open_at = True, now
        self._detector.add(self)

    def stop(self) -> None:
        self.running = False
        self._cancelled_at = {}
        self._detector.remove(self)

    def clear(self) -> None:
        """The instance's host is new, or has come back to life."""
        self.stuck, self._left_hanging = "", False

    def remember_batch(self, responses: Sequence[Response | None], took: int) -> None:
        """The batch that has just ended took longer than any in the history."""
        succeeded = any(response is None or response.error is None for response in responses)
        if succeeded and self._paused_at < self._instance.batch_started:
            self._history.batch = took

    def remember_request(self, request: Request, response: Response, took: int) -> None:
        """The same for a request that outlived its batch."""
        succeeded = request.owner is not None and response.error is None and not request.cancelled
        if succeeded and self._paused_at < request.arrived:
            self._history.open_request = took

    def start_limit(self) -> float:
        """The seconds that a new worker gets to load the model and warm it up, or 0 for no limit."""
        history, limit = self._history, self._detector.limit
        return max(limit(0, history.kills), limit(history.start, history.kills)) if self._detector.timeout else 0

    def check(self, now: int) -> None:
        instance = self._instance
        wanted = [each for each in (*instance.batch, *instance.open) if each.owner is not None and not each.cancelled]
        if any(request.paused for request in wanted):
            self._paused_at, self.progressed = now, True
        if any(map(awaits_earlier_step, instance.batch)):
            self.progressed = True  # Its stream waits for that step, whose own instance is watched.
        if self.progressed:
            self._progress_at, self.progressed, self._left_hanging = now, False, False
        if not instance.open:
            self._none_open_at = now

        # A model that waits for another gets longer, so that the one at fault is ended first.
        if instance.awaits_other_models:
            self._awaited_at = now
        patience = 2 if self._awaited_at >= max(instance.batch_started, self._progress_at) else 1
        history, limit = self._history, self._detector.limit
        batch_silence = (now - max(instance.batch_started, self._progress_at)) / SECOND if instance.batch else 0
        batch_is_stuck = batch_silence > patience * limit(history.batch, history.kills)
        open_silence = (now - max(self._none_open_at, self._progress_at)) / SECOND
        open_limit = patience * limit(history.open_request, history.kills)

        if batch_is_stuck or open_silence > open_limit:
            silence = f"has made no progress for {batch_silence if batch_is_stuck else open_silence:.0f} s"
            self._report(silence, bool(wanted))
            if not wanted and (batch_is_stuck or not instance.batch):
                if instance.end_hang(f"{silence} on requests that nobody waits for"):
                    return
                self._left_hanging = True
            elif batch_is_stuck:
                instance.still_stuck()
        elif self.stuck and not self._left_hanging:
            log.info("model '%s': instance '%s' is no longer stuck", instance.model_name, instance.name)
            self.stuck = ""
        self._give_up_cancelled(now, open_limit)
        if not (instance.batch or instance.open):
            self.stop()

    def _report(self, silence: str, waited_for: bool) -> None:
        instance, is_new = self._instance, not self.stuck
        who = "a client still waits" if waited_for else "nobody waits"
        self.stuck = f"stuck: instance '{instance.name}' {silence}, and {who} for it; loading the model replaces it"
        if is_new:
            self._statistics.hangs += 1
            log.warning("model '%s' is %s", instance.model_name, self.stuck)

    def _give_up_cancelled(self, now: int, limit: float) -> None:
        """A cancelled request that the model never ends would count against the limits, and block an unload."""
        instance, seen = self._instance, self._cancelled_at
        cancelled = [request for request in instance.open if request.cancelled and request not in instance.batch]
        self._cancelled_at = {request: seen.get(request, now) for request in cancelled}
        for request, since in list(self._cancelled_at.items()):
            if now - since > limit * SECOND:
                instance.give_up(request)
