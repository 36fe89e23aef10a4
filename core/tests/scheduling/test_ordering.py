"""`preserve_ordering`, and the timers behind every delay and timeout."""

import random

import pytest
from support.fake_clock import request

from despina.base.records import Response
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
