"""What the state machine needs of an event loop."""

from collections.abc import Callable
from typing import Protocol


class LoopAccess(Protocol):
    """A `Connection` is one. Tests supply another, with a fake clock."""

    def now(self) -> float: ...

    def soon(self, callback: Callable[[], None]) -> None:
        """Call back once this turn of the loop is over."""

    def set_alarm(self, when: float) -> None:
        """Call `Session.expire` at that time, in place of any earlier request."""

    def offload(self, work: Callable[[], None], done: Callable[[], None]) -> None:
        """Run `work` on another thread, then `done` on this one."""
