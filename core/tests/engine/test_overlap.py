"""Instances that hold two batches at once, as those on a GPU do. The hosts are fake, and so is the clock."""

import pytest
from support import fake_engine

from despina.base.errors import Cancelled
from despina.hosting.runner import Started


class OverlappingHost(fake_engine.FakeHost):
    following = ()

    async def start(self, spec):
        await super().start(spec)
        return Started(metadata={}, overlaps=True)

    def execute(self, batch):
        assert not self.following
        if self.batch:
            self.following = batch
        else:
            self.batch = batch

    def finish(self):
        done, self.batch, self.following = self.batch, self.following, ()
        answers = [fake_engine.Response({"Y": request.inputs["X"]}) for request in done]
        self.instance.batch_done(answers, (0, 1000, 0))
        self.world.settle()


@pytest.fixture
def serve(world, monkeypatch):
    def serve(config="", **flags):
        monkeypatch.setattr(fake_engine, "FakeHost", OverlappingHost)
        world.write("m", {1: 10}, config)
        assert world.start(load_model="m", **flags) == {}
        return world.hosts[0]

    return serve


def held(host):
    return list(host.batch), list(host.following)


def restarted(world):
    world.advance(1)
    return world.hosts[0]


def test_a_busy_instance_is_sent_one_more_batch_and_no_further(world, serve):
    host = serve()
    first, second, third = (world.send("m") for _ in range(3))
    assert held(host) == ([first.request], [second.request])
    host.finish()
    assert held(host) == ([second.request], [third.request])
    host.finish()
    host.finish()
    assert [each.error for each in (first, second, third)] == [None] * 3


def test_a_free_instance_goes_before_a_busy_one(world, serve):
    serve("instance_group { count: 2 }")
    world.send("m"), world.send("m")
    assert [(len(host.batch), len(host.following)) for host in world.hosts] == [(1, 0), (1, 0)]


def test_a_request_that_is_cancelled_in_the_next_batch_is_answered_once(world, serve):
    host = serve()
    first, second = world.send("m"), world.send("m")
    world.engine.cancel(second.request)
    host.finish()
    host.finish()
    assert first.error is None and isinstance(second.error, Cancelled)


def test_after_a_crash_each_batch_runs_alone_once_more(world, serve):
    host = serve()
    innocent, guilty, later = (world.send("m") for _ in range(3))
    host.kill("crashed")
    host = restarted(world)
    assert held(host) == ([later.request], [innocent.request])
    host.finish()
    assert held(host) == ([innocent.request], [])
    host.finish()
    host.kill("crashed again")
    assert (later.error, innocent.error) == (None, None)
    assert "crashed again" in guilty.error.message


def test_a_deadline_fails_only_the_running_batch(world, serve):
    serve(execution_deadline_ms=500)
    late, waiting = world.send("m"), world.send("m")
    restarted(world).finish()
    assert "execution deadline" in late.error.message and waiting.error is None


def test_cancelling_an_ensemble_ends_it_though_hundreds_of_its_steps_are_in_next_batches(world, serve, caplog):
    serve("instance_group { kind: KIND_CPU count: 200 }")
    step = 'step { model_name: "m" model_version: -1 input_map { key: "X" value: "X" } '
    step += 'output_map { key: "Y" value: "Y%d" } }'
    outputs = "".join(f'output {{ name: "Y{number}" data_type: TYPE_INT32 dims: 1 }}' for number in range(400))
    (world.root / "wide/1").mkdir(parents=True)
    (world.root / "wide/config.pbtxt").write_text(f"""
        platform: "ensemble" max_batch_size: 4 input {{ name: "X" data_type: TYPE_INT32 dims: 1 }} {outputs}
        ensemble_scheduling {{ {"".join(step % number for number in range(400))} }}
    """)
    world.load("wide")
    sent = world.send("wide")
    assert all(host.following for host in world.hosts)
    world.engine.cancel(sent.request)
    for host in world.hosts * 2:
        host.finish()
    assert isinstance(sent.error, Cancelled)
    assert world.registry.find("m").leases == 0
    assert "RecursionError" not in caplog.text
