"""Background tasks, jobs in threads, timers, and waiting for a change, on the server's event loop."""

from despina.base.offload import InOrder, expect_work, offload, reserve
from despina.base.tasks import Signal, Tasks, wait_for_any
from despina.base.timers import SECOND, FineClock, Timer
from despina.base.turns import ReadPacer, call_or_defer, defer, turn_is_spent

__all__ = [
    "SECOND",
    "FineClock",
    "InOrder",
    "ReadPacer",
    "Signal",
    "Tasks",
    "Timer",
    "call_or_defer",
    "defer",
    "expect_work",
    "offload",
    "reserve",
    "turn_is_spent",
    "wait_for_any",
]
