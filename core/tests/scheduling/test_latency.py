"""The latency target, in simulation: models of known cost under seeded random load. Times here are in milliseconds."""

import bisect
import itertools
import random

import numpy as np
import pytest
from support.fake_clock import MS, config, request, simulate

from despina.base.errors import Unavailable
from despina.builtin.latency_target.policy import LatencyTarget
from despina.scheduling.dynamic import DynamicBatcher

TARGET = 20 * MS


def targeted(instances=1, **batching):
    made = config(max_batch_size=64, dynamic_batching=batching)
    batcher = DynamicBatcher(made)
    batcher.add_policy(LatencyTarget(batcher, made, TARGET, instances))
    return batcher


def fixed_setting(size, timeout):
    policy = {"default_timeout_microseconds": timeout * 1000}
    return DynamicBatcher(config(max_batch_size=size, dynamic_batching={"default_queue_policy": policy}))


def poisson(*phases, burst=1):
    """Arrival times in nanoseconds. Each phase is a rate a millisecond and how long that lasts."""
    chance, times, start = random.Random(1), [], 0
    for rate, length in phases:
        now = start
        while (now := now + chance.expovariate(rate / burst)) < start + length:
            times += [int(now * MS)] * burst
        start += length
    return times


def swing(peak):
    """About 5,000 arrivals, at a rate that swings tenfold."""
    return poisson(*[(peak / 10, 2250 / peak), (peak, 2250 / peak)] * 2)


def model(fixed, per_row, *, stalls=0.0, slow=lambda now: False):
    """A batch's cost, with noise. That share of batches `stalls` for a heavy-tailed time; `slow` halves its speed."""
    chance = random.Random(0)

    def cost(batch, now):
        time = (fixed + per_row * sum(each.rows for each in batch)) * chance.lognormvariate(0, 0.1)
        if chance.random() < stalls:
            time += 4 * (chance.paretovariate(2) - 1)
        return time * MS * (2 if slow(now / MS) else 1)

    return cost


def on_one_core(cost, times, per_request):
    """Each request that arrives during a batch takes time from it, whether it is then answered or refused."""

    def shared(batch, now):
        end, index = now + cost(batch, now), bisect.bisect(times, now)
        while index < len(times) and times[index] < end:
            end, index = end + per_request * MS, index + 1
        return end - now

    return shared


def serve(scheduler, times, cost, instances=1, rows=(1,)):
    arrivals = [request(when, rows=size) for when, size in zip(times, itertools.cycle(rows))]
    outcome = simulate(scheduler, arrivals, cost, instances)
    assert len(outcome.latencies) + outcome.shed == len(times)
    return outcome


def p99(outcome):
    return np.percentile(outcome.latencies, 99)


def answered(outcome, since=0):
    """The rows that were answered, of the requests that arrived from that time on."""
    return sum(each.rows for batch in outcome.batches for each in batch if each.arrived >= since * MS)


OVERLOADS = {
    "a CPU model": (swing(6), lambda times: model(1.3, 0.18), {}),
    "a GPU model": (swing(13), lambda times: model(5, 0.02), {}),
    "no gain from batching": (swing(2.5), lambda times: model(0.05, 0.5), {}),
    "two instances": (swing(6.5), lambda times: model(1.3, 0.36), {"instances": 2}),
    "five times its capacity": (poisson((20, 400)), lambda times: model(4, 0.2), {}),
    "bursts": (poisson((2.5, 2000), burst=20), lambda times: model(2, 0.15), {}),
    "stalls": (swing(5), lambda times: model(2, 0.18, stalls=0.03), {}),
    "a slow spell": (poisson((3.5, 2000)), lambda times: model(2, 0.15, slow=lambda now: 500 < now < 1500), {}),
    "one core": (swing(4), lambda times: on_one_core(model(4, 0.2), times, 0.06), {}),
    "many rows": (poisson((0.7, 3000)), lambda times: model(2, 0.15), {"rows": (1, 16, 2, 8, 1, 4, 16)}),
    "a tight target": (poisson((1, 3000)), lambda times: model(11, 0.03), {}),
}


@pytest.mark.parametrize(("times", "cost", "options"), OVERLOADS.values(), ids=OVERLOADS)
def test_it_holds_p99_and_keeps_up_with_the_best_fixed_setting(times, cost, options):
    ours = serve(targeted(options.get("instances", 1)), times, cost(times), **options)
    settings = itertools.product((16, 32, 64), (5, 10))
    grid = [serve(fixed_setting(*setting), times, cost(times), **options) for setting in settings]
    assert p99(ours) <= TARGET
    assert answered(ours) >= 0.9 * max(answered(outcome) for outcome in grid if p99(outcome) <= TARGET)


def test_a_core_that_is_busy_refusing_does_not_talk_it_out_of_batching():
    times = poisson((4, 2000))
    outcome = serve(targeted(), times, on_one_core(model(5, 0.1, stalls=0.2), times, 0.1))
    assert len(outcome.latencies) > 10 * len(outcome.batches)


@pytest.mark.parametrize(("fixed", "per_row", "rate"), [(2, 0.15, 2), (6, 0.05, 0.2), (0.05, 0.5, 1.5)])
def test_nothing_is_shed_while_there_is_room(fixed, per_row, rate):
    outcome = serve(targeted(), poisson((rate, 2000 / rate)), model(fixed, per_row))
    assert outcome.shed == 0 and p99(outcome) <= TARGET


def test_a_burst_is_shared_among_instances_and_not_shed():
    times = poisson((2, 300)) + [400 * MS] * 60
    assert serve(targeted(2), times, model(1, 0.4), instances=2).shed == 0


def test_a_lone_request_is_not_kept_waiting():
    outcome = serve(targeted(), range(0, 2000 * MS, 10 * MS), lambda batch, now: 2 * MS)
    assert (outcome.shed, set(outcome.latencies)) == (0, {2 * MS})


@pytest.mark.parametrize("outlier", [0, 100], ids=["a cold start", "a stall"])
def test_it_recovers_from_one_very_slow_batch(outlier):
    usual, count, times = model(2, 0.15), itertools.count(), poisson((2.5, 2000))
    outcome = serve(targeted(), times, lambda batch, now: 500 * MS if next(count) == outlier else usual(batch, now))
    assert answered(outcome, since=1000) == sum(when >= 1000 * MS for when in times)


def test_it_learns_again_when_batching_starts_to_pay():
    def cost(batch, now):
        return 5 * MS * (len(batch) if now < 2000 * MS else 1)

    outcome = serve(targeted(), range(0, 5000 * MS, MS), cost)
    assert p99(outcome) <= TARGET
    assert answered(outcome, since=4000) == 1000


def test_a_model_slower_than_its_target_serves_whoever_finds_it_idle_and_still_batches():
    assert serve(targeted(), range(0, 2000 * MS, 100 * MS), model(60, 0)).shed == 0
    outcome = serve(targeted(), poisson((1, 2000)), model(30, 0.05))
    assert len(outcome.latencies) > 8 * len(outcome.batches)


def test_overload_sheds_the_lower_priority():
    arrivals = [request(n * MS // 10, priority=2 if n % 10 else 1) for n in range(10_000)]
    outcome = simulate(targeted(priority_levels=2, default_priority_level=2), arrivals, model(1, 0.3))
    assert outcome.shed > 5000 and p99(outcome) <= TARGET
    assert sum(each.priority == 1 for batch in outcome.batches for each in batch) > 0.99 * 1000


def test_a_queue_of_many_batches_refuses_on_arrival():
    scheduler = targeted()
    serve(scheduler, poisson((40, 50)), model(0.4, 0.01))
    with pytest.raises(Unavailable, match=r"latency target of 20 ms$"):
        for _ in range(20 * 64):
            scheduler.append(request(100 * MS), 100 * MS)
    assert len(scheduler) > 10 * 64


def test_requests_behind_a_stuck_batch_are_shed_at_the_target():
    scheduler = targeted()
    scheduler.append(request(), 0)
    assert scheduler.next_batch(0, 0)
    scheduler.append(waiting := request(MS), MS)
    assert scheduler.wake_at() == MS + TARGET
    scheduler.expire(MS + TARGET)
    ((dropped, error),) = scheduler.dropped
    assert dropped is waiting and isinstance(error, Unavailable) and "latency target of 20 ms" in error.message


def test_a_refusal_says_when_the_target_is_too_low():
    scheduler = targeted()
    serve(scheduler, [0], lambda batch, now: 15 * MS)
    scheduler.append(request(100 * MS), 100 * MS)
    scheduler.expire(100 * MS + TARGET)
    assert "even a batch of one row takes about 15.0 ms" in scheduler.dropped[0][1].message
