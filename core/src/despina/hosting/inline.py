"""Decides when a model is so quick that the hop to its thread costs more than running it on the event loop."""

from collections.abc import Mapping
from typing import Any

_FIRST_TRIAL, _LONGEST_TRIAL = 32, 1 << 14
_TOLERATED = 10  # Times the limit.


def has_steady_cost(config: Mapping[str, Any]) -> bool:
    """Whether no request can take much longer than the last, as a longer tensor or text would."""
    inputs = [*config["input"], *config.get("sequence_batching", {}).get("state", ())]
    return not any(-1 in entry["dims"] or entry["data_type"] == "TYPE_STRING" for entry in inputs)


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
