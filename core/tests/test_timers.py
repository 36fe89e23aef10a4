import asyncio
import time

import pytest

from despina.base.timers import Clock, FineClock, Timer

US = 1000

both_clocks = pytest.mark.parametrize("kind", [Clock, FineClock])


@both_clocks
def test_timers_never_fire_early_and_fine_ones_keep_their_order(kind):
    async def main():
        clock, fired, start = kind(), asyncio.Queue(), time.monotonic_ns()
        times = [start + delay * US for delay in (30_000, 100, -5, 6000, 3000)]
        for when in [*times, 2**80]:
            Timer(lambda when=when: fired.put_nowait((when, time.monotonic_ns() >= when)), clock).start_at(when)
        order = [await fired.get() for _ in times]
        # The loop's own timers count in milliseconds from whenever each was set, so close ones may swap.
        assert (order if kind is FineClock else sorted(order)) == [(when, True) for when in sorted(times)]
        clock.close()

    asyncio.run(main())


@both_clocks
def test_a_timer_that_is_cancelled_or_moved_does_not_fire_at_its_old_time(kind):
    async def main():
        clock, fired = kind(), []
        cancelled, moved = Timer(lambda: fired.append("cancelled"), clock), Timer(lambda: fired.append("moved"), clock)
        cancelled.start(0)
        moved.start(0)
        cancelled.cancel()
        moved.start(3600)
        await clock.sleep(0.002)
        assert (fired, cancelled.when) == ([], None)
        moved.start(0)
        await clock.sleep(0.002)
        assert (fired, moved.when) == (["moved"], None)
        clock.close()

    asyncio.run(main())


def test_cancelled_timers_do_not_pile_up():
    async def main():
        clock = FineClock()
        timer = Timer(lambda: None, clock)
        for _ in range(10_000):
            timer.start(3600)
        assert len(clock._alarms) <= 64
        clock.close()

    asyncio.run(main())
