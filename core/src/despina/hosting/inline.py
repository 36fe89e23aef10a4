"""Decides when a model is so quick that the hop to its thread costs more than running it on the event loop."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from despina.base.records import Request

_FIRST_TRIAL, _LONGEST_TRIAL = 32, 1 << 14
_TOLERATED = 10  # Times the limit.
_MOST_SHAPES = 4096


def takes_text(config: Mapping[str, Any]) -> bool:
    """The shape of a text tensor does not say how much work it is."""
    return any(entry["data_type"] == "TYPE_STRING" for entry in _inputs(config))


def has_variable_shapes(config: Mapping[str, Any]) -> bool:
    return any(-1 in entry["dims"] for entry in _inputs(config))


def _inputs(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [*config["input"], *config.get("sequence_batching", {}).get("state", ())]


class QuickShapes:
    """For a model with variable shapes: those of the requests that have been in a quick batch.

    Only these may run on the loop. Any other shape may take any time, even one with fewer elements.
    """

    def __init__(self) -> None:
        self._known: set[Hashable] = set()

    def covers(self, batch: Sequence[Request]) -> bool:
        return self._known.issuperset(map(_shapes, batch))

    def add(self, batch: Sequence[Request]) -> None:
        if len(self._known) >= _MOST_SHAPES:
            self._known.clear()
        self._known.update(map(_shapes, batch))


def _shapes(request: Request) -> Hashable:
    return tuple([(name, tensor.shape) for name, tensor in request.inputs.items()])


class InlinePolicy:
    """Says where a `ThreadHost` runs its next batch.

    A streak of quick batches, the trial, moves the model onto the event loop. It moves back once its batches have
    overrun the limit by much in all, with quick ones making up for slow ones. So a cold cache or a short preemption
    does not move it.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._trial = _FIRST_TRIAL
        self._streak = 0
        self._overrun = 0
        self.quick = False
        """Whether to run on the loop."""

    def is_within_limit(self, in_model: int, in_all: int) -> bool:
        """Whether `observe` would count this batch as quick."""
        return max(in_model, in_all // 4) < self._limit

    def observe(self, in_model: int, in_all: int) -> None:
        """Note a batch's nanoseconds. `in_all` adds joining and splitting, which hold the GIL on any thread."""
        excess = max(in_model, in_all // 4) - self._limit
        self._overrun = max(self._overrun + excess, 0) if self.quick else 0
        if excess < 0 or (self.quick and self._overrun < _TOLERATED * self._limit):
            self._streak += 1
            self.quick = self._streak >= self._trial
            return
        if self.quick:
            # A model that keeps being sent back must prove itself for longer. One that was merely preempted need not.
            lasted = self._streak - self._trial >= _FIRST_TRIAL * 8
            self._trial = _FIRST_TRIAL if lasted else min(self._trial * 4, _LONGEST_TRIAL)
        self._streak, self.quick = 0, False
