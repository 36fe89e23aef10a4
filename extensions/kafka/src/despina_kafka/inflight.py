"""Limits the messages that each model holds at once, so that a slow or failing model takes no room from another."""

from collections import deque

from despina_kafka.partition import Job

_RECOVERY_STEP = 0.5  # Seconds between two increases of a lowered limit.


class Inflight:
    """One model's count of messages and its limit, which the `Pipeline` keeps."""

    def __init__(self, most: int) -> None:
        self.busy = 0
        """Messages that are in the engine or in a thread."""
        self.limit = self._most = most
        """Lower for a while after an overload."""
        self._limit_changed_at = 0.0
        self.suspects: deque[Job] = deque()
        """Messages that have failed, and wait to be tried again with no other in the model."""
        self.runs_suspect = False
        self.isolated = False
        """Whether a suspect waits or runs."""

    def has_room(self) -> bool:
        return self.busy < self.limit and not self.isolated

    @property
    def is_idle(self) -> bool:
        """Whether a new one would be the same."""
        return not (self.busy or self.isolated) and self.limit == self._most

    def lower_limit(self, now: float) -> None:
        """The model is overloaded. If messages kept its queue full, it would refuse every other caller."""
        if self.busy // 2 < self.limit:
            self.limit, self._limit_changed_at = max(self.busy // 2, 1), now

    def recover_limit(self, now: float) -> None:
        if self.limit < self._most and now - self._limit_changed_at > _RECOVERY_STEP:
            self.limit, self._limit_changed_at = min(self.limit + self.limit // 4 + 1, self._most), now
