"""Drives schedulers as the engine does, but on a fake clock and with no model."""

import heapq
import itertools
from typing import NamedTuple

from despina.base.errors import Error
from despina.base.records import Request
from despina.config import normalise

US, MS = 1000, 1_000_000


def config(**fields):
    return normalise({"name": "m", **fields})


def request(arrived=0, inputs=None, **fields):
    made = Request("m", "1", inputs or {})
    vars(made).update(arrived=arrived, **fields)
    return made


class Outcome(NamedTuple):
    latencies: list[int]
    """Of the requests that were answered."""
    shed: int
    batches: list[list[Request]]
    end: int

    @property
    def rate(self):
        return len(self.latencies) / self.end * 1e9


def simulate(scheduler, arrivals, cost, instances=1, follow_up=None):
    """Serve `arrivals` on instances that take `cost(batch, now)`. `follow_up(now)` may send a request per answer."""
    order = itertools.count()
    events = [(each.arrived, next(order), each) for each in arrivals]
    heapq.heapify(events)
    idle, latencies, batches, shed, now = list(range(instances)), [], [], 0, 0
    while events or len(scheduler):
        now = min(when for when in (scheduler.wake_at(), events[0][0] if events else None) if when is not None)
        while events and events[0][0] <= now:
            event = heapq.heappop(events)[2]
            if isinstance(event, Request):
                try:
                    scheduler.append(event, now)
                except Error:
                    shed += 1
                continue
            scheduler.batch_finished(*event, now)
            idle.append(event[0])
            for answered in event[1]:
                latencies.append(now - answered.arrived)
                if follow_up and (more := follow_up(now)):
                    heapq.heappush(events, (more.arrived, next(order), more))
        scheduler.expire(now)
        for instance in list(idle):
            if batch := scheduler.next_batch(instance, now):
                idle.remove(instance)
                batches.append(batch)
                heapq.heappush(events, (now + int(cost(batch, now)), next(order), (instance, batch)))
        shed += len(scheduler.dropped)
        scheduler.dropped.clear()
    return Outcome(latencies, shed, batches, now)
