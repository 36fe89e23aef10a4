"""Long runs of small jobs are spread over turns of the loop."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from despina.base import turns
from despina.base.turns import ReadPacer, call_or_defer, defer


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(turns, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_run_keeps_its_order_and_lets_others_in_between(clock):
    done, seen = [], []

    def job(number):
        clock.now += 0.0003
        done.append(number)

    async def main():
        for number in range(50):
            call_or_defer(job, number)
        while len(done) < 50:
            seen.append(len(done))
            await asyncio.sleep(0)

    asyncio.run(main())
    assert done == list(range(50))
    assert seen[0] == 7
    assert {later - earlier for earlier, later in itertools.pairwise(seen)} == {2}


def test_a_deferred_job_does_not_wait_behind_a_whole_run_of_calls(clock):
    done = []

    def job(name):
        clock.now += 0.003
        done.append(name)

    async def main():
        for _ in range(100):
            call_or_defer(job, "call")
        defer(lambda: job("other"))
        while len(done) < 101:
            await asyncio.sleep(0)

    asyncio.run(main())
    assert done.index("other") == 2


def test_a_job_that_raises_stops_no_other(clock):
    done, reported = [], []

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: reported.append(context["exception"]))
        defer(lambda: 1 / 0)
        defer(lambda: done.append(1))
        await asyncio.sleep(0)

    asyncio.run(main())
    assert done == [1] and [type(error) for error in reported] == [ZeroDivisionError]


def test_a_reader_rests_for_half_of_what_it_took_past_its_allowance():
    pacer = ReadPacer()
    assert [pacer.rest_after(seconds) for seconds in (0.0015, 0.0015, 0.0015, 0.0205)] == pytest.approx(
        [0, 0.0005, 0, 0.01]
    )
