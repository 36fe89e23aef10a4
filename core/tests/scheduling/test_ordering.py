"""`preserve_ordering`, and the timers behind every delay and timeout."""

import asyncio
import random
import time

import pytest
from support.fake_clock import US, request

from despina.base.records import Response
from despina.base.timers import Clock
from despina.scheduling.ordering import Ordering


@pytest.mark.parametrize("seed", range(20))
def test_responses_leave_in_dispatch_order_as_soon_as_they_may(seed):
    rng, ordering, delivered = random.Random(seed), Ordering(), []
    requests = [request(callback=delivered.append) for _ in range(12)]
    streams = {each: [Response(final=False) for _ in range(rng.randrange(3))] + [Response()] for each in requests}
    expected = [response for stream in streams.values() for response in stream]
    for each in requests + requests:
        ordering.enter(each)
    sent = []
    while streams:
        each = rng.choice(list(streams))
        sent.append(streams[each].pop(0))
        each.callback(sent[-1])
        if not streams[each]:
            del streams[each]
        assert delivered == expected[: len(delivered)]
        assert not streams or expected[len(delivered)] not in sent
    assert delivered == expected


def test_a_caller_that_raises_does_not_strand_the_responses_behind_it():
    ordering, delivered = Ordering(), []
    first, second = request(callback=lambda response: 1 / 0), request(callback=delivered.append)
    for each in (first, second):
        ordering.enter(each)
    second.callback(response := Response())
    first.callback(Response())
    assert delivered == [response]


@pytest.mark.parametrize("fine", [True, False])
def test_timers_fire_in_order_and_never_early(fine):
    async def main():
        clock, fired, start = Clock(fine=fine), asyncio.Queue(), time.monotonic_ns()
        times = [start + delay * US for delay in (30_000, 100, -5, 2500, 600)]
        for when in [*times, 2**80]:
            clock.call_at(when, lambda when=when: fired.put_nowait((when, time.monotonic_ns() >= when)))
        assert [await fired.get() for _ in times] == [(when, True) for when in sorted(times)]
        clock.close()

    asyncio.run(main())
