"""What the state machine needs of an event loop."""

from collections.abc import Callable
from typing import Protocol


class LoopAccess(Protocol):
    """A `Connection` is one. Tests supply another, with a fake clock."""

    def now(self) -> float: ...

    def soon(self, callback: Callable[[], None]) -> None:
        """Call back once this turn of the loop is over."""

    def turn_is_spent(self) -> bool:
        """Whether a long run of small jobs should stop, so that other connections are served."""

    def defer(self, job: Callable[[], None]) -> None:
        """Call `job` in a later turn that has time for it."""

    def read_later(self) -> None:
        """Read nothing for now. In a later turn, call `FrameReader.receive` with no bytes."""

    def set_alarm(self, when: float) -> None:
        """Call `Session.expire` at that time, in place of any earlier request."""

    def offload(self, size: int, work: Callable[[], None], done: Callable[[], None]) -> None:
        """Run `work`, which goes through about `size` bytes, on another thread, and then `done` on this one."""
