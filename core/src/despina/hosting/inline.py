"""Decides when a model is so quick that the hop to its thread costs more than running it on the event loop."""

from collections.abc import Mapping
from typing import Any

_FIRST_TRIAL, _LONGEST_TRIAL = 32, 1 << 14


def has_steady_cost(config: Mapping[str, Any]) -> bool:
    """Whether no request can take much longer than the last, as a longer tensor or text would."""
    inputs = [*config["input"], *config.get("sequence_batching", {}).get("state", ())]
    return not any(-1 in entry["dims"] or entry["data_type"] == "TYPE_STRING" for entry in inputs)


class InlinePolicy:
    """Says where a `ThreadHost` runs its next batch.

    A streak of quick batches, the trial, moves the model onto the event loop. One slow batch moves it back.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._trial = _FIRST_TRIAL
        self._streak = 0
        self.quick = False
        """Whether to run on the loop."""

    def observe(self, in_model: int, in_all: int) -> None:
        """Note a batch's nanoseconds. `in_all` adds joining and splitting, which hold the GIL on any thread."""
        if in_model < self._limit and in_all < self._limit * 4:
            self._streak += 1
            self.quick = self._streak >= self._trial
            return
        if self.quick:
            # A model that keeps being sent back must prove itself for longer. One that was merely preempted need not.
            lasted = self._streak - self._trial >= _FIRST_TRIAL * 8
            self._trial = _FIRST_TRIAL if lasted else min(self._trial * 4, _LONGEST_TRIAL)
        self._streak, self.quick = 0, False
