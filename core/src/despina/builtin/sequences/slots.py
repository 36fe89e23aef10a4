"""Sequences, the slots that they hold on instances, and the two ways to batch their steps: `direct` and `oldest`."""

import collections
import heapq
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


class InstanceSlots:
    """One instance's slots."""

    def __init__(self) -> None:
        self.holders: set[Sequence] = set()
        """The sequences that hold one."""
        self.ready = Ready()
        """Those whose next step can run, longest wait first."""
        self.down = self.retired = False
        self.freed: list[int] = []
        """A heap of the free slots below the highest ever used, so that a huge slot count costs nothing."""


class Slots:
    """Says which sequence holds which slot of which instance. `SequenceBatcher` owns it."""

    def __init__(self, per_instance: int, instances: int) -> None:
        self._per_instance = per_instance
        self.instances = {index: InstanceSlots() for index in range(instances)}

    def free_slot(self) -> tuple[int, int] | None:
        """A free slot and its instance: the lowest slot number over all instances, which spreads sequences out."""
        return min(
            (
                (slots.freed[0] if slots.freed else len(slots.holders), index)
                for index, slots in self.instances.items()
                if len(slots.holders) < self._per_instance and not slots.down and not slots.retired
            ),
            default=None,
        )

    def assign(self, sequence: Sequence, free_slot: tuple[int, int]) -> None:
        sequence.slot, sequence.instance = free_slot
        slots = self.instances[sequence.instance]
        if slots.freed:
            heapq.heappop(slots.freed)
        slots.holders.add(sequence)

    def release(self, sequence: Sequence) -> None:
        slots = self.instances[sequence.instance]
        slots.holders.remove(sequence)
        heapq.heappush(slots.freed, sequence.slot)
        sequence.slot = -1
