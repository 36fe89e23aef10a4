"""The default scheduler and the dynamic batcher, against a naive model of their rules, on seeded random histories."""

import collections
import random

import pytest
from support.fake_clock import US, config, request

from despina.base.errors import Code, Unavailable
from despina.scheduling.dynamic import DynamicBatcher, Fifo


def random_batching(rng, max_rows):
    def policy():
        return {
            "timeout_action": rng.choice(["REJECT", "DELAY"]),
            "default_timeout_microseconds": rng.choice([0, 0, 30, 90]),
            "allow_timeout_override": rng.random() < 0.5,
            "max_queue_size": rng.choice([0, 0, 5]),
        }

    levels = rng.choice([0, 0, 3])
    return {
        "preferred_batch_size": rng.sample(range(1, max_rows + 1), rng.randrange(min(3, max_rows))),
        "max_queue_delay_microseconds": rng.choice([0, 50]),
        "priority_levels": levels,
        "default_priority_level": levels and rng.randint(1, levels),
        "default_queue_policy": policy(),
        "priority_queue_policy": {"1": policy()} if levels else {},
    }


class Naive:
    """One list, sorted and searched at every step."""

    def __init__(self, batching, max_rows):
        self.batching, self.max_rows = batching, max_rows
        self.queue, self.deadlines, self.delayed = [], {}, {}

    def level(self, each):
        known = 0 < each.priority <= self.batching["priority_levels"]
        return each.priority if known else self.batching["default_priority_level"]

    def policy(self, each):
        return self.batching["priority_queue_policy"].get(str(self.level(each)), self.batching["default_queue_policy"])

    def add(self, each):
        policy = self.policy(each)
        if 0 < policy["max_queue_size"] <= sum(self.level(other) == self.level(each) for other in self.queue):
            return False
        self.queue.append(each)
        timeouts = [policy["default_timeout_microseconds"], each.timeout_us * policy["allow_timeout_override"]]
        if any(timeouts):
            self.deadlines[each] = each.arrived + min(filter(None, timeouts)) * US
        return True

    def remove(self, each):
        self.queue.remove(each)
        self.deadlines.pop(each, None)

    def expire(self, now):
        rejected = []
        for each in sorted((each for each, due in self.deadlines.items() if due <= now), key=self.deadlines.get):
            del self.deadlines[each]
            if self.policy(each)["timeout_action"] == "DELAY":
                self.delayed[each] = len(self.delayed)
            else:
                self.remove(each)
                rejected.append(each)
        return rejected

    def take(self, now):
        queue = sorted(self.queue, key=lambda each: (self.level(each), self.delayed.get(each, -1)))
        preferred = self.batching["preferred_batch_size"] or [self.max_rows]
        delay = self.batching["max_queue_delay_microseconds"] * US
        sizes = [sum(each.rows for each in queue[: count + 1]) for count in range(len(queue))]
        count = 0
        while count < len(queue) and sizes[count] <= self.max_rows and queue[count].key == queue[0].key:
            count += 1
        exact = [n + 1 for n in range(count) if sizes[n] in preferred]
        under = [n for n in range(1, min(count + 1, len(queue))) if sizes[n] > max(preferred)]
        late = delay and any(now - each.arrived >= delay for each in queue[:count])
        if (exact or under) and not late:
            count = exact[-1] if exact else under[0]
        elif queue and delay and not late and count == len(queue) and sizes[-1] < max(preferred):
            count = 0
        for each in queue[:count]:
            self.remove(each)
        return queue[:count]


@pytest.mark.parametrize("seed", range(150))
def test_the_batcher_follows_its_rules_and_ends_each_request_once(seed):
    rng = random.Random(seed)
    max_rows = rng.choice([1, 4, 8])
    batching = random_batching(rng, max_rows)
    scheduler = DynamicBatcher(config(max_batch_size=max_rows, dynamic_batching=batching))
    naive = Naive(batching, max_rows)
    accepted, ended, now = [], collections.Counter(), 0

    def dropped():
        found, scheduler.dropped = scheduler.dropped, []
        ended.update(each for each, _ in found)
        return [(each, error.code) for each, error in found]

    for _ in range(300):
        now += rng.choice([0, 1, 5, 20]) * US
        scheduler.expire(now)
        assert dropped() == [(each, Code.UNAVAILABLE) for each in naive.expire(now)]
        action = rng.random()
        if action < 0.6:
            rows, key = rng.choice([1, 1, rng.randint(1, max_rows)]), rng.choice("AAAAB")
            each = request(now, rows=rows, key=key, priority=rng.randrange(5), timeout_us=rng.choice([0, 0, 10, 60]))
            if naive.add(each):
                scheduler.append(each, now)
                accepted.append(each)
            else:
                with pytest.raises(Unavailable, match="Exceeds maximum queue size"):
                    scheduler.append(each, now)
        elif action < 0.7 and accepted:
            scheduler.cancel(each := rng.choice(accepted[-10:]))
            assert dropped() == [(each, Code.CANCELLED)] * (each in naive.queue)
            if each in naive.queue:
                naive.remove(each)
        else:
            batch = scheduler.next_batch(0, now)
            assert batch == naive.take(now)
            assert sum(each.rows for each in batch) <= max_rows
            assert batch or not naive.queue or scheduler.wake_at() > now
            ended.update(batch)
        assert len(scheduler) == len(naive.queue)
        if naive.deadlines:
            assert scheduler.wake_at() <= min(naive.deadlines.values())
    scheduler.drop_all(Unavailable("closed"))
    dropped()
    assert ended == collections.Counter(accepted)


@pytest.mark.parametrize("seed", range(10))
def test_the_default_scheduler_runs_requests_alone_and_in_order(seed):
    rng, scheduler, waiting = random.Random(seed), Fifo(), []
    for now in range(200):
        action = rng.random()
        if action < 0.55:
            waiting.append(request(now, priority=rng.randrange(3), timeout_us=1))
            scheduler.append(waiting[-1], now)
        elif action < 0.7 and waiting:
            scheduler.cancel(each := waiting.pop(rng.randrange(len(waiting))))
            scheduler.cancel(each)
            assert scheduler.dropped.pop()[0] is each
        else:
            scheduler.expire(now * 1000 * US)
            assert scheduler.next_batch(0, now) == waiting[:1]
            del waiting[:1]
        assert (len(scheduler), scheduler.dropped) == (len(waiting), [])


def test_levels_cost_nothing_until_they_are_used():
    batching = {"priority_levels": 2**63, "default_priority_level": 2**62}
    scheduler = DynamicBatcher(config(max_batch_size=8, dynamic_batching=batching))
    queue = [request(priority=level) for level in (2**63, 0, 7)]
    for each in queue:
        scheduler.append(each, 0)
    assert scheduler.next_batch(0, 0) == queue[::-1]
