"""The latency target, in simulation: models of known cost under Poisson load that swings tenfold."""

import random

import numpy as np
import pytest
from support.fake_clock import MS, config, request, simulate

from benchmarks.suites.latency import schedule
from despina.base.errors import Unavailable
from despina.builtin.latency_target.policy import LatencyTarget
from despina.scheduling.dynamic import DynamicBatcher

TARGET = 20 * MS


def targeted(instances=1, **batching):
    made = config(max_batch_size=64, dynamic_batching=batching)
    batcher = DynamicBatcher(made)
    batcher.add_policy(LatencyTarget(batcher, made, TARGET, instances))
    return batcher


def fixed_setting(size, timeout_ms):
    policy = {"default_timeout_microseconds": timeout_ms * 1000}
    return DynamicBatcher(config(max_batch_size=size, dynamic_batching={"default_queue_policy": policy}))


def linear(fixed_ms, row_ms):
    noise = random.Random(0)
    return lambda batch, now: (fixed_ms + row_ms * len(batch)) * MS * noise.lognormvariate(0, 0.1)


def p99(outcome):
    return np.percentile(outcome.latencies, 99)


@pytest.mark.parametrize(
    ("fixed_ms", "row_ms", "instances"), [(1.3, 0.18, 1), (5, 0.02, 1), (0.05, 0.5, 1), (1.3, 0.36, 2)]
)
def test_it_holds_p99_and_keeps_up_with_the_best_fixed_setting(fixed_ms, row_ms, instances):
    peak = 1.25 * instances * 64 / (fixed_ms + 64 * row_ms) * 1000
    times = schedule(peak, 15_000 / peak, seed=1)

    def serve(scheduler):
        return simulate(scheduler, [request(int(when * 1e9)) for when in times], linear(fixed_ms, row_ms), instances)

    ours = serve(targeted(instances))
    grid = [serve(fixed_setting(size, timeout)) for size in (16, 32, 64) for timeout in (5, 10, 14)]
    assert p99(ours) <= TARGET
    assert ours.rate >= 0.9 * max(outcome.rate for outcome in grid if p99(outcome) <= TARGET)
    assert len(ours.latencies) + ours.shed == len(times)


def test_erratic_timings_do_not_talk_it_out_of_batching():
    noise = random.Random(0)

    def cost(batch, now):
        return (1.3 + 0.18 * len(batch) + (noise.random() < 0.5) * noise.expovariate(1 / 8)) * MS

    outcome = simulate(targeted(), [request(n * MS // 4) for n in range(20_000)], cost)
    assert len(outcome.latencies) > 4 * len(outcome.batches)


def test_light_load_is_neither_shed_nor_kept_waiting():
    outcome = simulate(targeted(), [request(n * 10 * MS) for n in range(200)], lambda batch, now: 2 * MS)
    assert (outcome.shed, set(outcome.latencies)) == (0, {2 * MS})


def test_it_learns_again_when_batching_starts_to_pay():
    def cost(batch, now):
        return 5 * MS * (len(batch) if now < 2000 * MS else 1)

    outcome = simulate(targeted(), [request(n * MS) for n in range(10_000)], cost)
    assert p99(outcome) <= TARGET
    assert sum(each.arrived >= 9000 * MS for batch in outcome.batches for each in batch) == 1000


def test_a_model_slower_than_its_target_still_serves_whoever_finds_it_idle():
    outcome = simulate(targeted(), [request(n * 100 * MS) for n in range(20)], lambda batch, now: 3 * TARGET)
    assert (len(outcome.latencies), outcome.shed) == (20, 0)


def test_overload_sheds_the_lower_priority():
    arrivals = [request(n * MS // 10, priority=2 if n % 10 else 1) for n in range(20_000)]
    outcome = simulate(targeted(priority_levels=2, default_priority_level=2), arrivals, linear(1, 0.3))
    assert outcome.shed > 10_000
    assert sum(each.priority == 1 for batch in outcome.batches for each in batch) > 0.99 * 2000


def test_requests_behind_a_stuck_batch_are_shed_at_the_target():
    scheduler = targeted()
    scheduler.append(request(), 0)
    assert scheduler.next_batch(0, 0)
    scheduler.append(waiting := request(MS), MS)
    assert scheduler.wake_at() == MS + TARGET
    scheduler.expire(MS + TARGET)
    ((dropped, error),) = scheduler.dropped
    assert dropped is waiting and isinstance(error, Unavailable) and "latency target of 20 ms" in error.message
