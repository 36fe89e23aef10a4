"""Background tasks, jobs in threads, timers, and waiting for a change, on the server's event loop."""

from despina.base.offload import InOrder, expect_work, offload, reserve
from despina.base.tasks import Signal, Tasks, wait_for_any
from despina.base.timers import SECOND, FineClock, Timer

__all__ = [
    "SECOND",
    "FineClock",
    "InOrder",
    "Signal",
    "Tasks",
    "Timer",
    "expect_work",
    "offload",
    "reserve",
    "wait_for_any",
]
