"""`HangDetector`, and schedulers that raise, on fake hosts and a fake clock. The hang timeout is 10 s."""

import numpy as np
import pytest
from support.fake_engine import SEQUENCES

from despina.base.control import LoadModel, ServerReady, UnloadModel
from despina.base.errors import Cancelled, Unavailable
from despina.base.records import Response
from despina.base.timers import SECOND
from despina.plugins import hookimpl
from despina.scheduling.dynamic import Fifo

DECOUPLED = "model_transaction_policy { decoupled: true }\n"
READY = [("1", "READY")]


def serve(world, config="", *plugins, history=True, **flags):
    world.write("m", {1: 10}, config)
    assert world.start(*plugins, load_model="m", **flags) == {}
    if history:
        world.infer("m")
    return world.hosts[0]


def abandon(world, name="m", **fields):
    sent = world.send(name, **fields)
    world.engine.cancel(sent.request)
    return sent


def seconds_until_killed(world, host):
    for seconds in range(1, 2000):
        world.advance(1)
        if host not in world.hosts:
            return seconds
    return None


def finish_after(world, host, seconds, response):
    world.advance(seconds)
    host.batch = []
    host.instance.batch_done([response], (0, int(seconds * SECOND), 0))


def open_stream(world, host):
    sent = world.send("m", streaming=True)
    finish_after(world, host, 0.001, None)
    return sent


def answer(final=True):
    return Response({"Y": np.zeros((1, 1), np.int32)}, final=final)


def stuck(world):
    return world.registry.find("m").stuck_instances


def test_an_abandoned_batch_is_ended_and_the_queue_is_served(world):
    host = serve(world)
    hung, queued = abandon(world), world.send("m")
    assert seconds_until_killed(world, host) in (11, 12)
    assert "that nobody waits for" in hung.error.message
    world.advance(1)
    world.finish()
    assert (queued.tag, world.index("m"), world.registry.find("m").statistics.hangs) == (10, READY, 1)
    world.advance(2)
    assert world.clock.running_timers == 0


@pytest.mark.parametrize(
    ("earlier", "limit"), [(answer(), 80), (Response(error=Unavailable("no")), 60)], ids=["success", "failure"]
)
def test_the_limit_follows_the_longest_batch_that_succeeded(world, earlier, limit):
    host = serve(world, history=False)
    world.send("m")
    finish_after(world, host, 8, earlier)
    abandon(world)
    assert limit <= seconds_until_killed(world, host) <= limit + 2


def test_each_kill_doubles_the_limit_three_times(world):
    serve(world)
    for limit in (10, 20, 40, 80, 80):
        abandon(world)
        assert limit <= seconds_until_killed(world, world.hosts[0]) <= limit + 2
        world.advance(1)
        world.infer("m")


def test_a_timeout_of_zero_ends_nothing(world):
    host = serve(world, hang_timeout_secs=0)
    abandon(world)
    assert (seconds_until_killed(world, host), world.index("m")) == (None, READY)


def test_a_batch_is_only_shown_as_stuck_while_one_of_its_clients_waits(world):
    host = serve(world, "dynamic_batching {}")
    world.send("m")
    gone, waiting = world.send("m"), world.send("m")
    host.finish()
    world.engine.cancel(gone.request)
    assert seconds_until_killed(world, host) is None
    ((_, state, reason),) = world.index("m")
    assert (state, stuck(world), world.call(ServerReady())) == ("READY", 1, True)
    assert reason.startswith("stuck: instance 'm_0' has made no progress for 199")
    world.engine.cancel(waiting.request)
    assert (seconds_until_killed(world, host), stuck(world)) == (1, 0)


def test_a_long_batch_that_ends_is_no_longer_stuck(world):
    host = serve(world)
    sent = world.send("m")
    finish_after(world, host, 100, answer())
    world.advance(1)
    assert (sent.error, world.index("m")) == (None, READY)


def test_a_slow_reader_is_no_hang_and_no_history(world):
    host = serve(world)
    sent = world.send("m")
    world.engine.pause(sent.request, True)
    finish_after(world, host, 100, answer())
    abandon(world)
    assert (world.index("m"), seconds_until_killed(world, host) < 13) == (READY, True)


def test_a_load_replaces_a_stuck_version_and_leaves_its_waiting_client_alone(world):
    old = serve(world)
    waiting, queued = world.send("m"), world.send("m")
    world.advance(12)
    world.load("m")
    world.advance(1)
    assert isinstance(queued.error, Unavailable) and waiting.responses == []
    fresh = world.send("m")
    world.hosts[1].finish()
    assert (fresh.tag, world.index("m")) == (10, READY)
    world.engine.cancel(waiting.request)
    world.advance(2)
    assert (old in world.hosts, world.states("m")) == (False, [(1, "SERVING")])


def test_a_stuck_thread_refuses_requests_until_it_returns(world):
    host = serve(world)
    host.killable = False
    _, queued = abandon(world), world.send("m")
    world.advance(12)
    assert (world.index("m")[0][1], stuck(world), world.call(ServerReady())) == ("UNAVAILABLE", 1, False)
    assert "stuck" in queued.error.message
    with pytest.raises(Unavailable, match="loading the model replaces it"):
        world.send("m")
    host.finish()
    assert (world.infer("m"), world.index("m"), stuck(world)) == (10, READY, 0)


def test_new_sequences_avoid_a_stuck_thread(world):
    serve(world, "instance_group { kind: KIND_CPU count: 2 }\n" + SEQUENCES, history=False)
    abandon(world, sequence_id=1, sequence_start=True)
    (host,) = [host for host in world.hosts if host.batch]
    (other,) = set(world.hosts) - {host}
    host.killable = False
    world.advance(62)
    for number in (2, 3, 4):
        sent = world.send("m", sequence_id=number, sequence_start=True)
        other.finish()
        assert sent.tag == 10
    assert (world.index("m")[0][1], stuck(world)) == ("READY", 1)


def test_an_ensembles_abandoned_step_is_ended(world):
    host = serve(world)
    world.write_ensemble("both", "m", "m")
    world.load("both")
    sent = abandon(world, "both")
    assert seconds_until_killed(world, host) < 13
    assert isinstance(sent.error, Cancelled)


def test_of_a_caller_and_the_hung_model_that_it_calls_only_the_second_is_ended(world):
    caller = serve(world)
    world.write("inner", {1: 20})
    world.load("inner")
    world.infer("inner")
    outer = world.send("m")
    inner = world.send("inner", gateway=caller.instance.calls)
    world.engine.cancel(outer.request)
    assert seconds_until_killed(world, world.hosts[1]) < 13
    assert inner.error is not None and caller in world.hosts
    caller.finish()
    assert seconds_until_killed(world, caller) is None


def test_a_stream_that_ignores_its_cancellation_is_ended(world):
    host = serve(world, DECOUPLED, history=False)
    sent = world.send("m", streaming=True)
    for seconds in range(200):
        if seconds == 100:
            assert world.index("m") == READY
            world.engine.cancel(sent.request)
        if host in world.hosts:
            host.instance.responded(sent.request, answer(final=False))
        world.advance(1)
    assert 160 <= len(sent.responses) <= 164 and "nobody waits" in sent.responses[-1].error.message


def test_an_async_model_is_judged_by_how_long_its_requests_stay_open(world):
    host = serve(world, DECOUPLED, history=False)
    first = open_stream(world, host)
    world.advance(3)
    host.instance.responded(first.request, answer())
    world.engine.cancel(open_stream(world, host).request)
    assert 30 <= seconds_until_killed(world, host) <= 33


def test_a_cancelled_request_that_never_ends_does_not_cost_other_streams_their_worker(world):
    host = serve(world, DECOUPLED, history=False)
    forgotten, healthy = open_stream(world, host), open_stream(world, host)
    world.engine.cancel(forgotten.request)
    for _ in range(63):
        host.instance.responded(healthy.request, answer(final=False))
        world.advance(1)
    assert isinstance(forgotten.error, Cancelled)
    assert (world.hosts, world.index("m"), world.registry.find("m").leases) == ([host], READY, 1)


def test_a_slow_load_goes_on_unless_the_model_is_unloaded(world):
    serve(world)
    world.write("m", {1: 11})
    world.slow_down("m")
    load = world.begin(LoadModel("m"))
    world.advance(3600)
    assert not load.done()
    world.call(UnloadModel("m"))
    assert "it was unloaded before" in load.exception(timeout=0).message
    assert (world.hosts, world.index("m")) == ([], [("1", "UNAVAILABLE", "unloaded")])


def test_a_restart_that_hangs_is_killed(world):
    host = serve(world)
    world.slow_down("m")
    host.kill("it crashed")
    world.advance(0.1)
    assert seconds_until_killed(world, world.hosts[0]) == 60
    world.speed_up("m")
    world.advance(1)
    assert world.infer("m") == 10


@pytest.mark.parametrize("method", ["next_batch", "expire", "responded", "batch_finished"])
def test_a_scheduler_that_keeps_raising_fails_its_requests(world, method, caplog):
    class Faulty(Fifo):
        observes_results = True

    class Plugin:
        @hookimpl
        def despina_scheduler(self):
            return Faulty()

    def fail(*arguments):
        raise KeyError("a value of some request")

    serve(world, "", Plugin())
    setattr(Faulty, method, fail)
    requests = [world.send("m") for _ in range(3)]
    world.finish()
    expected = "the scheduler Faulty of model 'm' raised KeyError; the server's log has the details"
    assert [sent.error.message for sent in requests] == [expected] * 3
    assert caplog.text.count("Traceback") == 1
    delattr(Faulty, method)
    assert world.infer("m") == 10


@pytest.mark.parametrize(
    "strategy",
    [
        "oldest { max_queue_delay_microseconds: 1000 }",
        "direct { max_queue_delay_microseconds: 1000 minimum_slot_utilization: 1 }",
    ],
)
def test_a_sequence_with_a_queue_delay_leaves_no_timers(world, strategy):
    config = f"sequence_batching {{ max_sequence_idle_microseconds: 3600000000 {strategy} }}"
    host = serve(world, config, history=False)
    for step in range(1000):
        sent = world.send("m", sequence_id=1, sequence_start=step == 0, sequence_end=step == 999)
        assert not host.batch
        world.advance(0.002)
        host.finish()
        assert sent.tag == 10 and world.clock.running_timers <= 2
    world.unload("m")
    world.remove("m")
    world.advance(130)
    assert world.clock.running_timers == 0
