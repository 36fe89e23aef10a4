"""Puts requests back in their scheduler, after the death of the worker that they had been sent ahead to."""

from collections.abc import Callable, Iterable
from time import monotonic_ns

from despina.base.errors import Error, as_error
from despina.base.records import Request
from despina.scheduling.scheduler import Scheduler


def requeue_unstarted(requests: Iterable[Request], scheduler: Scheduler, instance: int) -> None:
    """The worker died before it began these, so they go back to the head of the queue."""
    now = monotonic_ns()
    waiting = [request for request in requests if request.owner is not None]
    while batch := scheduler.next_batch(instance, now):
        waiting += batch
    for request in waiting:
        request.instance, request.ticket = None, 0
        scheduler.append(request, now)


def requeue_overlapped(
    requests: Iterable[Request],
    scheduler: Scheduler,
    fail: Callable[[Request, Error], None],
    error: Error,
    *,
    suspected: bool,
) -> None:
    """For a worker that held two batches. A request that is `suspected` of the crash gets only one more try."""
    for request in requests:
        if request.owner is None:
            continue
        if request.cancelled or (request.repeated and suspected):
            fail(request, error)
            continue
        request.instance, request.ticket, request.repeated = None, 0, suspected
        try:
            scheduler.append(request, monotonic_ns())
        except Exception as refusal:
            fail(request, as_error(refusal))
