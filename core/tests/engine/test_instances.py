"""`BackendModel`, `Instance`, `Supervisor` and `DeadlockDetector`, on fake hosts and a fake clock."""

import pytest
from support.fake_engine import SEQUENCES, FakeClock, stepped_loop

from despina.base.control import ModelReady
from despina.base.errors import Cancelled, Error, Unavailable
from despina.ipc.supervisor import Supervisor


def instances(count):
    return f"instance_group {{ kind: KIND_CPU count: {count} }}\n"


def serve(world, config="", **flags):
    world.write("m", {1: 10}, config)
    assert world.start(load_model="m", **flags) == {}


def regroup(world, before, after):
    path = world.root / "m/config.pbtxt"
    path.write_text(path.read_text().replace(instances(before), instances(after)))
    world.load("m")


# BackendModel.


def test_each_free_instance_gets_a_batch_and_the_rest_wait(world):
    serve(world, instances(2) + "dynamic_batching {}")
    requests = [world.send("m") for _ in range(7)]
    first, second = world.hosts
    assert (len(first.batch), len(second.batch), world.registry.find("m").pending) == (1, 1, 5)
    first.finish()
    assert first.batch == [sent.request for sent in requests[2:6]]
    world.finish()
    assert [sent.tag for sent in requests] == [10] * 7


def test_a_batch_that_is_not_full_waits_for_its_delay(world):
    serve(world, "dynamic_batching { max_queue_delay_microseconds: 1000000 }")
    world.send("m")
    world.advance(0.99)
    assert world.hosts[0].batch == []
    world.advance(0.02)
    assert len(world.hosts[0].batch) == 1


def test_an_unload_does_not_wait_for_that_delay(world):
    serve(world, "dynamic_batching { max_queue_delay_microseconds: 1000000 }")
    sent = world.send("m")
    world.unload("m")
    world.finish()
    assert (sent.tag, world.hosts) == (10, [])


def test_thousands_of_dropped_requests_are_all_answered_though_each_answer_cancels_another(world):
    serve(world)
    model, errors = world.registry.find("m"), []
    _, *queued = (world.send("m").request for _ in range(8001))
    for request, sibling in zip(queued, reversed(queued), strict=True):
        request.callback = lambda answer, sibling=sibling: (errors.append(answer.error), world.engine.cancel(sibling))
    model.scheduler.drop_all(outage := Unavailable("an outage"))
    model.dispatch()
    world.advance(0.001)
    assert errors == [outage] * 8000
    world.finish()


def test_a_cancelled_request_leaves_the_queue(world):
    serve(world)
    running, queued = world.send("m"), world.send("m")
    world.engine.cancel(queued.request)
    assert isinstance(queued.error, Cancelled)
    world.finish()
    assert (running.tag, world.registry.find("m").leases) == (10, 0)


def test_a_removed_instance_first_finishes_its_batch(world):
    serve(world, instances(2))
    requests = [world.send("m"), world.send("m")]
    regroup(world, 2, 1)
    assert (len(world.hosts), world.starts) == (2, 2)
    world.finish()
    assert ([sent.tag for sent in requests], len(world.hosts), world.interrupted) == ([10, 10], 1, [])


def test_a_removed_instance_first_finishes_its_sequences(world):
    serve(world, instances(2) + SEQUENCES)
    for number in range(1, 9):
        world.infer("m", sequence_id=number, sequence_start=True)
    regroup(world, 2, 1)
    assert len(world.hosts) == 2
    assert [world.infer("m", sequence_id=number, sequence_end=True) for number in range(1, 9)] == [10] * 8
    assert len(world.hosts) == 1


# Instance.


def test_a_death_fails_the_running_batch_and_keeps_the_queue(world):
    serve(world)
    running, queued = world.send("m"), world.send("m")
    world.hosts[0].kill("it crashed")
    assert running.error.message == "model 'm' failed: it crashed"
    world.advance(0.04)
    assert world.index("m") == [("1", "LOADING", "restarting: it crashed")]
    world.advance(0.02)
    world.finish()
    assert (queued.tag, world.index("m")) == (10, [("1", "READY")])


def test_a_crash_loop_refuses_requests_until_a_restart_succeeds(world):
    serve(world, max_worker_restarts=2)
    world.write("m", {1: 10}, broken=[1])
    world.hosts[0].kill("it crashed")
    queued = world.send("m")
    world.advance(1)
    assert (world.starts, world.hosts) == (3, [])
    assert "crash loop, 3 failures in a row: its weights are broken" in queued.error.message
    with pytest.raises(Unavailable, match="crash loop"):
        world.send("m")
    world.write("m", {1: 10})
    world.advance(58)
    assert not world.call(ModelReady("m"))
    world.advance(2)
    assert world.infer("m") == 10


def test_a_finished_batch_ends_a_run_of_failures(world):
    serve(world, max_worker_restarts=1)
    for _ in range(3):
        world.hosts[0].kill("it crashed")
        world.advance(0.06)
        assert world.infer("m") == 10


def test_a_load_replaces_a_version_in_a_crash_loop_though_no_file_has_changed(world):
    serve(world, max_worker_restarts=0)
    world.hosts[0].kill("it crashed")
    world.load("m")
    assert world.infer("m") == 10
    world.advance(100)
    assert (world.starts, len(world.hosts)) == (2, 1)


@pytest.mark.parametrize("seconds", [0.01, 1], ids=["in the pause", "while it starts"])
def test_an_unload_ends_a_restart(world, seconds):
    serve(world)
    world.slow_down("m")
    world.hosts[0].kill("it crashed")
    world.advance(seconds)
    world.unload("m")
    world.speed_up("m")
    world.advance(100)
    assert (world.states("m"), world.hosts) == ([], [])


def test_the_deadline_counts_from_the_start_of_each_batch(world):
    serve(world, execution_deadline_ms=1000)
    first, second = world.send("m"), world.send("m")
    world.advance(0.9)
    world.hosts[0].finish()
    world.advance(0.9)
    assert (first.tag, second.responses) == (10, [])
    world.advance(0.2)
    assert "passed its execution deadline of 1000 ms" in second.error.message
    assert world.infer("m") == 10


def test_the_deadline_waits_for_a_slow_reader(world):
    serve(world, execution_deadline_ms=1000)
    sent = world.send("m")
    world.engine.pause(sent.request, True)
    world.advance(10.5)
    world.engine.pause(sent.request, False)
    world.advance(0.9)
    assert sent.responses == []
    world.advance(0.2)
    assert "deadline" in sent.error.message


# Supervisor.


class Child:
    """Its restarts fail while it is `broken`."""

    def __init__(self, loop, **limits):
        self.clock = FakeClock(loop)
        self.supervisor = Supervisor(self._restart, self._failed, clock=self.clock, **limits)
        self.broken, self.pauses = False, []
        self.supervisor.started()

    def _failed(self, reason):
        self._failed_at = self.clock.now()

    async def _restart(self):
        self.pauses.append(round((self.clock.now() - self._failed_at) / 1e9, 3))
        if self.broken:
            raise Error("still broken")
        self.supervisor.started()


@pytest.fixture
def loop():
    with stepped_loop() as made:
        yield made


@pytest.mark.parametrize(
    ("max_restarts", "seconds", "pauses"),
    [(None, 17, [0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5]), (2, 121, [0.05, 0.1, 60, 60])],
)
def test_pauses_double_up_to_a_limit(loop, max_restarts, seconds, pauses):
    child = Child(loop, max_restarts=max_restarts)
    child.broken = True
    child.supervisor.died("it crashed")
    child.clock.advance(seconds)
    assert child.supervisor.in_crash_loop == (max_restarts is not None)
    assert child.supervisor.stop()
    child.clock.advance(1000)
    assert child.pauses == pauses


def test_a_child_that_lives_long_starts_again_from_the_shortest_pause(loop):
    child = Child(loop)
    for lifetime in (1, 29, 31, 1):
        child.supervisor.died("it crashed")
        child.clock.advance(lifetime)
    assert child.pauses == [0.05, 0.1, 0.2, 0.05]
    assert not child.supervisor.stop()


# DeadlockDetector.


def call_from(world, host, name, *, from_execute=True):
    return world.send(name, gateway=host.instance.calls, parents=host.batch if from_execute else ())


@pytest.mark.parametrize(("from_execute", "seconds"), [(True, 0.1), (False, 2)])
def test_a_call_that_waits_for_its_own_instance_is_failed(world, from_execute, seconds):
    serve(world)
    outer = world.send("m")
    inner = call_from(world, world.hosts[0], "m", from_execute=from_execute)
    world.advance(seconds - 0.01)
    assert inner.responses == []
    world.advance(0.02)
    assert inner.error.message.startswith("deadlock: model 'm' calls 'm'")
    world.finish()
    assert outer.tag == 10


def test_the_detector_runs_only_while_a_call_is_open(world):
    serve(world, instances(2), hang_timeout_secs=0)
    world.send("m")
    assert world.clock.running_timers == 0
    caller, other = sorted(world.hosts, key=lambda host: not host.batch)
    inner = call_from(world, caller, "m")
    world.advance(10)
    assert (inner.responses, world.clock.running_timers) == ([], 1)
    other.finish()
    world.advance(0.06)
    assert (inner.tag, world.clock.running_timers) == (10, 0)
    again = call_from(world, caller, "m")
    world.advance(0.01)
    assert (again.responses, world.clock.running_timers) == ([], 1)
