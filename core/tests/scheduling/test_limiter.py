"""The rate limiter's turns."""

import collections
import random

import pytest

from despina.base.errors import ConfigError
from despina.builtin.rate_limiter.resources import CPU, RateLimiter


def join(limiter, priority=0, device=CPU, everywhere=False, **counts):
    resources = [{"name": name, "count": count, "global": everywhere} for name, count in counts.items()]
    return limiter.register({"resources": resources, "priority": priority}, device, None)


def granted(limiter, *claims):
    for claim in claims:
        limiter.request(claim)
    return list(iter(limiter.grant, None))


def turns(limiter, claims, count):
    """Who runs, while all of `claims` always have work."""
    order = []
    for _ in range(count):
        (claim,) = granted(limiter, *claims)
        limiter.release(claim, executed=True)
        order.append(claim)
    return order


@pytest.mark.parametrize("seed", range(40))
def test_no_resource_is_overdrawn_and_nobody_starves(seed):
    rng = random.Random(seed)
    limiter = RateLimiter({("A", None): 4, ("B", None): 3})
    claims = [
        join(limiter, rng.randrange(4), rng.choice([0, 1]), A=rng.randrange(5), B=rng.randrange(4)) for _ in range(6)
    ]
    holding, served = [], collections.Counter()
    for _ in range(600):
        holding += granted(limiter, *rng.sample(claims, 3))
        used = sum((collections.Counter(claim.demand) for claim in holding), collections.Counter())
        assert len(set(holding)) == len(holding) > 0
        assert all(count <= {"A": 4, "B": 3}[name] for (name, _), count in used.items())
        limiter.release(claim := holding.pop(rng.randrange(len(holding))), executed=True)
        served[claim] += 1
    assert min(served[claim] for claim in claims) > 10


def test_turns_are_in_inverse_proportion_to_priority():
    limiter = RateLimiter({})
    claims = [join(limiter, priority, R=1) for priority in (0, 2, 4)]
    assert list(map(turns(limiter, claims, 70).count, claims)) == [40, 20, 10]


def test_a_newcomer_goes_first_but_does_not_make_up_for_lost_time():
    limiter = RateLimiter({})
    old = join(limiter, R=1)
    turns(limiter, [old], 100)
    new = join(limiter, R=1)
    order = turns(limiter, [old, new], 10)
    assert order[0] is new and order.count(old) >= 4


def test_others_wait_behind_the_first_in_line_even_if_they_fit():
    limiter = RateLimiter({("R", None): 3})
    holder, large, small = join(limiter, R=2), join(limiter, R=3), join(limiter, R=1)
    assert granted(limiter, holder, large, small) == [holder]
    limiter.release(holder, executed=True)
    assert granted(limiter) == [large]


def test_capacity_is_the_largest_demand_and_follows_unloads():
    limiter = RateLimiter({})
    large, *small = (join(limiter, R=count) for count in (2, 1, 1, 1))
    assert granted(limiter, *small) == small[:2]
    limiter.unregister(large)
    limiter.release(small[0], executed=True)
    assert granted(limiter) == []


@pytest.mark.parametrize(("everywhere", "running"), [(False, 2), (True, 1)])
def test_a_resource_is_per_device_unless_it_is_global(everywhere, running):
    limiter = RateLimiter({})
    assert len(granted(limiter, *(join(limiter, 0, device, everywhere, R=1) for device in (0, 1)))) == running


def test_demands_that_could_never_be_met_are_refused():
    limiter = RateLimiter({("R", None): 2, ("R", 1): 5})
    join(limiter, device=1, R=5)
    for counts, message in (({"R": 3}, "needs 3 of resource 'R' .* provides 2"), ({"S": 1}, "provides 0")):
        with pytest.raises(ConfigError, match=message):
            join(limiter, **counts)
    with pytest.raises(ConfigError, match="both as global and per device"):
        join(limiter, everywhere=True, R=1)
