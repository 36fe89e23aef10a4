"""Background tasks, timers, and waiting for a change, on the server's event loop."""

from despina.base.tasks import Signal, Tasks, wait_for_any
from despina.base.timers import SECOND, FineClock, Timer

__all__ = ["SECOND", "FineClock", "Signal", "Tasks", "Timer", "wait_for_any"]
