"""Jobs in threads: their lanes, what they are charged, and the order of their results."""

import asyncio
import threading

import pytest

from despina.base.errors import Cancelled, Unavailable
from despina.base.offload import InOrder, expect_work, offload, reserve, stop_offloading

MIB = 1 << 20


def run(test):
    async def main():
        gate = threading.Event()
        try:
            await asyncio.wait_for(test(gate), 60)
        finally:
            gate.set()
            stop_offloading()

    asyncio.run(main())


@pytest.mark.parametrize("declared", [True, False])
def test_large_jobs_do_not_queue_smaller_ones_even_if_they_looked_small(declared):
    async def test(gate):
        def large():
            expect_work(0 if declared else 100 * MIB)
            return gate.wait()

        jobs = [offload(100 * MIB if declared else 10, large) for _ in range(8)]
        assert [await offload(size, str, size) for size in (10, MIB, 10 * MIB)] == ["10", str(MIB), str(10 * MIB)]
        assert not any(job.done() for job in jobs)
        gate.set()
        assert await asyncio.gather(*jobs) == [True] * 8

    run(test)


def test_jobs_of_a_few_megabytes_do_not_queue_a_tiny_one():
    async def test(gate):
        jobs = [offload(3 * MIB, gate.wait) for _ in range(4)]
        assert await offload(100, str, 1) == "1"
        assert not any(job.done() for job in jobs)

    run(test)


def test_a_job_is_charged_once_though_it_restarts_in_each_lane():
    async def test(gate):
        def grow():
            for _ in range(100):
                reserve(MIB // 2 + 1)

        charges = []
        await offload(0, grow, charge=charges.append)
        assert sum(charges) == 100 * (MIB // 2 + 1)

    run(test)


@pytest.mark.parametrize("size", [10, 2 * MIB])
def test_a_job_with_no_room_fails_and_builds_nothing_large(size):
    async def test(gate):
        def refuse(size):
            raise Unavailable("full")

        built = []
        with pytest.raises(Unavailable, match="full"):
            await offload(0, lambda: (reserve(size), built.append(size)), charge=refuse)
        assert built == ([] if size > MIB else [size])

    run(test)


def test_stopping_cancels_the_jobs_that_wait():
    async def test(gate):
        jobs = [offload(100 * MIB, gate.wait) for _ in range(2)]
        stop_offloading()
        gate.set()
        assert isinstance((await asyncio.gather(*jobs, return_exceptions=True))[1], Cancelled)

    run(test)


def test_what_is_added_in_order_is_called_in_order():
    async def test(gate):
        line, called = InOrder(), []
        slow, quick = offload(0, gate.wait), offload(0, int)
        for number, job in enumerate((None, slow, quick, None)):
            line.add(lambda number=number: called.append(number), job)
        await quick
        assert called == [0]
        gate.set()
        await slow
        await asyncio.sleep(0)
        assert called == [0, 1, 2, 3]

    run(test)


def test_owners_take_turns_within_a_lane():
    async def test(gate):
        order = []
        jobs = [offload(10 * MIB, gate.wait)]
        jobs += [offload(10 * MIB, order.append, owner, owner=owner) for owner in "aaaabbc"]
        gate.set()
        await asyncio.gather(*jobs)
        assert "".join(order) == "abcabaa"

    run(test)
