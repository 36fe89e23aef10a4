"""Contains what a scheduler raises. It may be a plugin's, and its fault must cost only its own model's requests."""

import contextlib
import logging

from despina.base.errors import Error
from despina.discovery.manager import survive
from despina.scheduling.scheduler import Scheduler

log = logging.getLogger("despina")


class SchedulerFaults:
    """Logs the faults of one version's scheduler, and words them for clients."""

    def __init__(self, scheduler: Scheduler, model_name: str) -> None:
        self._scheduler = scheduler
        self._subject = f"the scheduler {type(scheduler).__name__} of model '{model_name}'"
        self._last = ""

    def report(self, exception: Exception) -> Error:
        """Log a fault, unless it is of the same kind as the last, and return what clients are told."""
        fault = f"{self._subject} raised {type(exception).__name__}"
        if fault != self._last:
            self._last = fault
            log.error("%s: %s", fault, exception, exc_info=exception)
        return Error(f"{fault}; the server's log has the details")

    def drop_waiting(self, exception: Exception) -> None:
        """The scheduler has raised in a dispatch, and nothing says that it will ever give up its requests."""
        error, scheduler = self.report(exception), self._scheduler
        with contextlib.suppress(Exception):
            scheduler.drop_all(error)
        with contextlib.suppress(Exception):
            scheduler.dropped += [(request, error) for request in scheduler.waiting()]

    def survive(self, step: str) -> contextlib.AbstractContextManager[None]:
        """For a step of a commit, a drain or a close, which nothing may interrupt."""
        return survive(self._subject, step)
