"""How an instance's ready sequences become a batch: `direct` or `oldest`."""

import collections
from collections.abc import Hashable, Mapping
from typing import Any

from despina.plugins.gateway import Request
from despina.plugins.scheduling import BatchRule, cut_batch


class Sequence:
    """A sequence's own record. State lives here and not under its id, which a client may reuse at once."""

    rows = 1

    def __init__(self, name: Hashable) -> None:
        self.name = name
        self.steps: collections.deque[Request] = collections.deque()
        self.state: dict[str, Any] = {}
        self.running: Request | None = None
        self.unanswered: set[Request] = set()  # Dispatched steps. Only streams can be several at once.
        self.instance = self.slot = -1  # Without a slot: in the backlog, or over.
        self.closed = False  # It takes no more steps.
        self.key: Hashable = None  # Of the next step, while that is ready.
        self.arrived = 0  # When the next step became ready.


Ready = collections.OrderedDict[Sequence, None]
Choice = tuple[list[Sequence | None], str, int | None]
"""The batch's rows, with None for a filler; why it was cut; and, for no rows, when to ask again."""


class Direct:
    """Row i is slot i."""

    def __init__(self, options: Mapping[str, Any], max_rows: int) -> None:
        self.slots = max_rows
        self._utilization = options.get("minimum_slot_utilization", 0.0)
        self._delay = options.get("max_queue_delay_microseconds", 0) * 1000 if self._utilization else 0

    def choose(self, ready: Ready, now: int) -> Choice:
        # The longest wait sets the shapes; a busy low slot could otherwise shut a different shape out for ever.
        first = next(iter(ready))
        chosen = {sequence.slot: sequence for sequence in ready if sequence.key == first.key}
        if len(chosen) == self.slots:
            reason = "full"
        elif len(chosen) < len(ready):
            reason = "shape"
        else:
            reason = "idle"
        # The threshold is stored as FP32.
        if self._delay and len(chosen) / self.slots < self._utilization - 1e-6:
            if now < first.arrived + self._delay:
                return [], "", first.arrived + self._delay
            reason = "delay"
        return [chosen.get(slot) for slot in range(max(chosen) + 1)], reason, None


class Oldest:
    """A dynamic batcher over each sequence's next step."""

    def __init__(self, options: Mapping[str, Any], max_rows: int) -> None:
        self.slots = max(options.get("max_candidate_sequences", 0), 0) or max_rows
        self._rule = BatchRule.from_config(options, max_rows)

    def choose(self, ready: Ready, now: int) -> Choice:
        batch, reason, due = cut_batch(ready, now, self._rule)
        return list(batch), reason, due
