"""What the state machine needs of a socket and an event loop. Tests replace both."""

from collections.abc import Callable
from typing import Protocol

from despina.plugins.grpc import Buffer


class Socket(Protocol):
    """The writing half of an asyncio transport."""

    def write(self, data: bytes, /) -> None: ...

    def writelines(self, parts: list[Buffer], /) -> None: ...

    def get_write_buffer_size(self) -> int: ...

    def can_write_eof(self) -> bool: ...

    def write_eof(self) -> None: ...

    def close(self) -> None: ...

    def abort(self) -> None: ...


class LoopAccess(Protocol):
    def now(self) -> float: ...

    def soon(self, callback: Callable[[], None]) -> None:
        """Call back once this turn of the loop is over."""

    def set_alarm(self, when: float) -> None:
        """Call `Session.expire` at that time, in place of any earlier request."""

    def offload(self, work: Callable[[], None], done: Callable[[], None]) -> None:
        """Run `work` on another thread, then `done` on this one."""
