"""Which versions share a worker, and which instance is blamed when it dies. No process is started."""

import asyncio

import pytest

from despina.hosting.pool import Tenant, WorkerPool


class Member:
    """Stands in for an instance's host, and records what its worker tells it."""

    def __init__(self, pool, backend="a", gpu=None, tenant=None, apart=False):
        self.tenant = tenant or Tenant(pool, "model", backend, on_gpu=True, apart=apart)
        self.worker = self.tenant.worker_for(gpu)
        self.worker.members.add(self)
        self.attached, self.lost, self.failed = True, "", None
        self.was_busy = self.was_killer = self.abandoned = False
        self.tenant.loaded()

    def recover(self, reason, *, fail):
        self.failed = fail


def test_versions_share_only_past_the_limit_and_then_with_the_idlest():
    pool = WorkerPool(2)
    first, second, other_backend, apart = Member(pool), Member(pool), Member(pool, "b"), Member(pool, apart=True)
    assert len({first.worker, second.worker, other_backend.worker, apart.worker}) == 4
    assert Member(pool, tenant=first.tenant).worker is first.worker
    assert Member(pool).worker is second.worker
    first.worker.last_used, second.worker.last_used = 1, 2
    assert Member(pool).worker is Member(pool).worker is first.worker


def test_a_worker_that_has_been_left_makes_room():
    pool = WorkerPool(2)
    staying, leaving = Member(pool), Member(pool)
    leaving.worker.leave(leaving)
    assert Member(pool).worker not in (staying.worker, leaving.worker)


def test_models_on_a_gpu_share_a_worker_unless_that_would_make_one_wait():
    pool = WorkerPool(2)
    first, second, elsewhere = Member(pool, "a", gpu=0), Member(pool, "b", gpu=0), Member(pool, "a", gpu=1)
    assert first.worker is second.worker is not elsewhere.worker
    first.worker.last_used = 2
    later = Member(pool, gpu=0)
    assert later.worker is not first.worker
    later.worker.last_used = 1
    assert Member(pool, gpu=0).worker is later.worker


@pytest.mark.parametrize(
    ("busy", "killer", "failed", "suspects", "apart"),
    [
        pytest.param({0}, None, {0}, set(), {0}, id="one was at work"),
        pytest.param({0, 1}, 1, {1}, set(), {1}, id="one asked for the kill"),
        pytest.param({0, 1}, None, set(), {0, 1}, set(), id="several were at work"),
        pytest.param(set(), None, {0, 1, 2}, set(), set(), id="none was at work"),
    ],
)
def test_blame(busy, killer, failed, suspects, apart):
    async def check():
        pool = WorkerPool(1)
        members = [Member(pool) for _ in range(3)]
        worker = members[0].worker
        for number, member in enumerate(members):
            assert member.failed is None, "it was judged before every instance had heard of the death"
            member.attached, member.lost = False, "was killed"
            member.was_busy, member.was_killer = number in busy, number == killer
            worker.review()
        assert [member.failed for member in members] == [number in failed for number in range(3)]
        assert set(worker.suspects) == {members[number] for number in suspects}
        assert [each.tenant.worker_for(None) is not worker for each in members] == [n in apart for n in range(3)]
        while worker.suspects:
            assert [member for member in members if worker.may_work(member)] == [worker.suspects[0]]
            worker.acquit(worker.suspects[0])
        assert all(map(worker.may_work, members))

    asyncio.run(check())
