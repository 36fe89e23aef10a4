"""`ModelManager`, `LoadTransaction` and `Unloader`, on fake hosts and a fake clock."""

import gc
import json
import tempfile
import time
import weakref

import pytest
from support.fake_engine import ALL_VERSIONS, SEQUENCES, World

from despina.base.control import LoadModel, ModelMetadata, ServerReady, UnloadModel
from despina.base.errors import Error, InvalidArgument, NotFound, Unavailable
from despina.engine.models.manager import FORGET_AFTER
from despina.plugins import hookimpl
from despina.plugins.engine import LoadObserver, VersionSelection

ONE_MB = 'parameters { key: "despina.memory_mb" value { string_value: "1" } }\n'
TENSOR = {"data_type": "TYPE_INT32", "dims": [1]}
CONFIG = {
    "backend": "fake",
    "max_batch_size": 4,
    "input": [{"name": "X", **TENSOR}],
    "output": [{"name": "Y", **TENSOR}],
}
UPLOAD = {"config": json.dumps(CONFIG), "files": {"1/model.txt": b"7"}}


@pytest.fixture
def uploads(tmp_path, monkeypatch):
    (tmp_path / "uploads").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "uploads"))
    return tmp_path / "uploads"


# All or none.


def test_a_reload_passes_through_every_state_and_drops_no_request(world):
    world.write("m", {1: 10})
    world.start(load_model="m")
    running, queued = world.send("m"), world.send("m")
    world.write("m", {1: 11})
    world.slow_down("m")
    reload = world.begin(LoadModel("m"))
    assert world.states("m") == [(1, "SERVING"), (1, "LOADING")]
    during = world.send("m")
    seen = set()
    world.loop.after_turn = lambda: seen.update(state for _, state in world.states("m"))
    world.speed_up("m")
    assert reload.result(0) is None
    assert world.states("m") == [(1, "DRAINING"), (1, "SERVING")]
    assert world.infer("m") == 11
    assert [running.tag, queued.tag, during.tag] == [10, 10, 10]
    assert seen == {"LOADING", "WARM", "SERVING", "DRAINING", "CLOSING"}
    assert (world.states("m"), len(world.hosts), world.interrupted) == ([(1, "SERVING")], 1, [])


def test_one_broken_version_keeps_all_the_new_ones_out(world):
    world.write("m", {1: 10, 2: 20}, ALL_VERSIONS)
    world.start(load_model="m")
    hosts = list(world.hosts)
    world.write("m", {1: 11, 3: 30}, ALL_VERSIONS, broken=[3])
    with pytest.raises(InvalidArgument, match="failed to load 'm', its weights are broken"):
        world.load("m")
    assert (world.serving("m"), world.hosts) == ({1: 10, 2: 20}, hosts)
    reason = "the last reload failed: its weights are broken"
    assert world.index("m") == [("1", "READY", reason), ("2", "READY", reason)]
    assert world.call(ServerReady())


def test_a_load_builds_only_what_has_changed(world):
    world.write("m", {1: 10, 2: 20}, ALL_VERSIONS)
    world.start(load_model="m")
    world.load("m")
    assert world.starts == 2
    world.write("m", {2: 21}, ALL_VERSIONS)
    world.load("m")
    assert (world.starts, world.serving("m")) == (3, {1: 10, 2: 21})


def test_a_failed_load_is_retried_and_then_makes_the_server_unready(world):
    world.write("m", {1: 10}, broken=[1])
    assert list(world.start(load_model="m", model_load_retry_count=2)) == ["m"]
    assert (world.starts, world.hosts) == (3, [])
    assert world.index("m") == [("1", "UNAVAILABLE", "its weights are broken")]
    assert not world.call(ServerReady())
    world.unload("m")
    assert world.call(ServerReady())


# The order of changes.


def test_an_unload_waits_for_the_load_before_it(world):
    world.write("m", {1: 10})
    world.start()
    world.slow_down("m")
    load, unload = world.begin(LoadModel("m")), world.begin(UnloadModel("m"))
    assert not unload.done() and world.index("m") == [("1", "LOADING")]
    world.speed_up("m")
    assert (load.result(0), unload.result(0)) == (None, None)
    assert (world.index("m"), world.hosts) == ([("1", "UNAVAILABLE", "unloaded")], [])


def test_a_load_goes_on_when_its_caller_hangs_up(world):
    world.write("m", {1: 10})
    world.start()
    world.slow_down("m")
    assert world.begin(LoadModel("m")).cancel()
    world.settle()
    world.speed_up("m")
    assert world.infer("m") == 10


def test_builds_take_turns_but_a_load_that_builds_nothing_does_not(world):
    for name in ("loaded", "slow", "next"):
        world.write(name, {1: 10})
    world.start(load_model="loaded", model_load_thread_count=1)
    world.slow_down("slow")
    replies = [world.begin(LoadModel(name)) for name in ("slow", "next", "loaded")]
    assert [reply.done() for reply in replies] == [False, False, True]
    world.speed_up("slow")
    assert world.infer("next") == 10


def test_an_ensemble_goes_and_returns_with_its_member(world):
    world.write("a", {1: 10})
    world.write("b", {1: 20})
    world.write_ensemble("e", "a", "b")
    world.start(load_model="e")
    accepted = world.send("e")
    world.unload("b")
    with pytest.raises(NotFound):
        world.send("e")
    assert world.states("b") == [(1, "DRAINING")]  # The accepted request has yet to reach it.
    world.finish()
    assert (accepted.tag, world.states("b")) == (20, [])
    world.load("b")
    assert world.infer("e") == 20
    world.unload("e", dependents=True)
    assert (world.serving("a"), world.serving("b")) == ({}, {1: 20})


@pytest.mark.parametrize(
    ("old", "new", "stays"),
    [
        ('"Y" data_type: TYPE_INT32', '"Y" data_type: TYPE_INT64', False),
        ('"Y" data_type: TYPE_INT32 dims: 1', '"Y" data_type: TYPE_INT32 dims: 3', False),
        ("max_batch_size: 4", "max_batch_size: 2", True),
    ],
)
def test_an_ensemble_goes_while_a_reloaded_member_would_break_its_declared_output(world, old, new, stays):
    world.write("a", {1: 10})
    world.write("b", {1: 20})
    world.write_ensemble("e", "a", "b")
    world.start(load_model="e")
    config = world.root / "b/config.pbtxt"
    config.write_text(config.read_text().replace(old, new))
    world.load("b")
    ((_, state, reason),) = world.index("e")
    assert state == ("READY" if stays else "UNAVAILABLE") and "step 2 ('b')" in reason
    world.write("b", {1: 21})
    world.load("b")
    assert world.infer("e") == 21


def test_ensembles_that_contain_each_other_are_refused(world):
    world.write("a", {1: 10})
    world.write_ensemble("e", "a", "f")
    world.write_ensemble("f", "a", "e")
    world.start()
    with pytest.raises(InvalidArgument, match="circular dependency between ensembles"):
        world.load("e")


def test_a_poll_acts_only_once_the_files_have_stopped_changing(world):
    world.write("m", {1: 10})
    world.start(model_control_mode="poll", repository_poll_secs=1)
    world.advance(0.5)
    for tag in (11, 12, 13):
        world.write("m", {1: tag})
        world.advance(1)
        assert world.serving("m") == {1: 10}
    world.advance(1)
    assert (world.serving("m"), world.starts) == ({1: 13}, 2)


# Draining and stopping.


@pytest.mark.parametrize("ending", ["end", "timeout"])
def test_an_unloaded_version_closes_when_its_last_sequence_ends(world, ending):
    world.write("s", {1: 10}, "sequence_batching { max_sequence_idle_microseconds: 2000000 }")
    world.start(load_model="s")
    world.infer("s", sequence_id=1, sequence_start=True)
    world.unload("s")
    world.advance(1)
    assert world.index("s") == [("1", "UNLOADING")]
    if ending == "end":
        assert world.infer("s", sequence_id=1, sequence_end=True) == 10
    else:
        world.advance(1.1)
    assert (world.states("s"), world.hosts) == ([], [])


def test_shutdown_waits_for_sequences_and_then_for_requests(world):
    world.write("s", {1: 10}, SEQUENCES)
    world.write("m", {1: 20})
    world.start(load_on_demand=True)
    world.slow_down("s")
    world.send("s", sequence_id=1, sequence_start=True)
    winding = world.spawn(world.engine.wind_down(time.monotonic() + 3600))
    with pytest.raises(Unavailable, match="starts no new sequence"):
        world.send("s", sequence_id=2, sequence_start=True)
    world.speed_up("s")
    world.finish()
    assert not winding.done()
    world.infer("s", sequence_id=1, sequence_end=True)
    assert winding.done()
    world.slow_down("m")
    last = world.send("m")
    draining = world.spawn(world.engine.drain(time.monotonic() + 3600))
    world.speed_up("m")
    assert not draining.done()
    world.finish()
    assert draining.done() and last.tag == 20


def test_closing_ends_every_request_and_load(world):
    world.write("m", {1: 10})
    world.write("slow", {1: 20})
    world.start(load_on_demand=True)
    world.slow_down("slow")
    requests = [world.send("m"), world.send("m"), world.send("slow")]
    load = world.begin(LoadModel("slow"))
    world.stop()
    assert [type(sent.error) for sent in requests] == [Unavailable] * 3
    assert isinstance(load.exception(0), Unavailable)
    assert world.clock.running_timers == 0


def test_closing_at_any_turn_of_an_upload_leaves_no_file_or_host(tmp_path, uploads):
    for turns in range(200):
        with World(tmp_path) as world:
            world.start(allow_model_upload=True)
            reply = world.engine.call(LoadModel("m", **UPLOAD))
            for _ in range(turns):
                world.loop.turn()
            finished = reply.done()
        assert reply.done() and list(uploads.iterdir()) == []
        if finished:
            break
    assert reply.result(0) is None


# The memory budget.


def test_a_load_wakes_when_the_model_in_its_way_falls_idle(world):
    world.write("a", {1: 10}, ONE_MB)
    world.write("b", {1: 20}, ONE_MB)
    world.start(load_on_demand=True, model_memory_budget_mb=1)
    first, second = world.send("a"), world.send("b")
    assert world.states("b") == [(1, "LOADING")]
    world.finish()
    assert (first.tag, second.tag) == (10, 20)
    assert world.index("a") == [("1", "UNAVAILABLE", "evicted to make room for 'b'")]


def test_a_load_gives_up_on_a_model_that_stays_busy(world):
    world.write("a", {1: 10}, ONE_MB)
    world.write("b", {1: 20}, ONE_MB)
    world.start(load_on_demand=True, model_memory_budget_mb=1)
    world.send("a")
    waiting = world.send("b")
    world.advance(9.9)
    assert not waiting.responses
    world.advance(0.2)
    assert "the models that fill it are busy" in waiting.error.message


def test_a_load_gives_up_as_soon_if_the_load_in_its_way_is_waiting_for_it(world):
    world.write("caller", {1: 10}, ONE_MB)
    world.write("callee", {1: 20}, ONE_MB)
    world.start(load_on_demand=True, model_memory_budget_mb=1)
    world.slow_down("caller")
    world.send("caller")
    inner = world.send("callee", gateway=world.hosts[0].instance.calls)
    world.advance(10.2)
    assert "it needs 1 MB" in inner.error.message


def test_metadata_that_is_asked_for_as_a_load_ends_does_not_load_again(world):
    world.write("m", {1: 10})
    world.start(load_on_demand=True)
    answer = world.engine.handler(ModelMetadata)(ModelMetadata("m"))
    world.load("m")
    world.write("m", {1: 11})
    assert world.spawn(answer).result()["versions"] == ["1"]
    assert world.serving("m") == {1: 10}


# What is gone is freed.


def watch(world, name):
    record = world.registry.records[name]
    return [weakref.ref(each) for each in (record, *record.built())]


def assert_freed(world, name, references):
    assert world.index(name) != []
    world.advance(2 * FORGET_AFTER + 1)
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)
    assert world.index(name) == []


def test_an_unloaded_model_is_forgotten_only_if_its_folder_has_gone(world):
    world.write("kept", {1: 10})
    world.write("gone", {1: 10})
    world.start(load_model="*")
    references = watch(world, "gone")
    world.unload("kept")
    world.unload("gone")
    world.remove("gone")
    assert_freed(world, "gone", references)
    assert world.index("kept") == [("1", "UNAVAILABLE", "unloaded")]
    assert world.clock.running_timers == 0


def test_a_model_that_drains_for_long_is_freed_afterwards(world):
    world.write("m", {1: 10})
    world.start(load_model="m")
    references = watch(world, "m")
    world.send("m")
    world.unload("m")
    world.remove("m")
    world.advance(5 * FORGET_AFTER)
    world.finish()
    assert_freed(world, "m", references)


def test_an_upload_is_freed_with_its_files(world, uploads):
    world.start(allow_model_upload=True)
    world.load("m", **UPLOAD)
    assert world.infer("m") == 7 and len(list(uploads.iterdir())) == 1
    references = watch(world, "m")
    world.unload("m")
    assert list(uploads.iterdir()) == []
    assert_freed(world, "m", references)


def test_an_evicted_model_is_freed(world):
    world.write("m", {1: 10}, ONE_MB)
    world.start(load_on_demand=True, model_idle_secs=8, model_memory_budget_mb=1)
    world.infer("m")
    references = watch(world, "m")
    world.advance(7)
    assert world.serving("m") == {1: 10}
    world.advance(4)
    world.remove("m")
    assert_freed(world, "m", references)


def test_a_failed_load_on_demand_is_freed(world):
    world.write("m", {1: 10}, broken=[1])
    world.start(load_on_demand=True)
    assert isinstance(world.send("m").error, Unavailable)
    assert isinstance(world.send("unknown").error, NotFound)
    assert world.call(ServerReady()) and list(world.registry.records) == ["m"]
    references = watch(world, "m")
    world.remove("m")
    assert_freed(world, "m", references)


@pytest.mark.parametrize("broken", [(), (1,)])
def test_a_model_that_a_poll_has_unloaded_is_freed(world, broken):
    world.write("m", {1: 10}, broken=broken)
    world.write("other", {1: 10})  # A repository that turns up empty would be an outage.
    world.start(model_control_mode="poll", repository_poll_secs=10)
    references = watch(world, "m")
    world.remove("m")
    world.advance(16)
    assert_freed(world, "m", references)


# A plugin's fault is reported under its name, and a load is still all or none.


class Faulty:
    """Once it is armed, one method of its observer or its selection raises."""

    method = ""
    chosen = None

    def _rigged(self, target):
        if hasattr(target, self.method):
            setattr(target, self.method, lambda *arguments: 1 / 0)
        return target

    @hookimpl
    def despina_load(self):
        return self._rigged(LoadObserver())

    @hookimpl
    def despina_select_versions(self):
        return self.chosen or self._rigged(VersionSelection([1], 1))

    @hookimpl
    def despina_model_loaded(self):
        if self.method == "despina_model_loaded":
            raise ZeroDivisionError

    @hookimpl
    def despina_intercept(self):
        if self.method == "despina_intercept":
            raise ZeroDivisionError


@pytest.fixture
def faulty(world):
    world.write("m", {1: 10})
    world.start(plugin := Faulty(), load_model="m")
    world.write("m", {1: 11})
    return plugin


BLAMED = "plugin 'Faulty' (a test) raised ZeroDivisionError"
BEFORE_COMMIT = ["before_build", "prepare_files", "despina_model_loaded", "despina_intercept", "after_build"]


@pytest.mark.parametrize("method", [*BEFORE_COMMIT, "verify", "before_commit", "save"])
def test_a_plugin_that_raises_before_the_commit_changes_nothing(world, faulty, method):
    faulty.method = method
    with pytest.raises(Error) as raised:
        world.load("m")
    assert BLAMED in raised.value.message
    assert (world.infer("m"), world.states("m"), len(world.hosts)) == (10, [(1, "SERVING")], 1)


@pytest.mark.parametrize("method", ["activate", "finished"])
def test_a_plugin_that_raises_from_the_commit_on_does_not_stop_it(world, faulty, method, caplog):
    faulty.method = method
    world.load("m")
    assert BLAMED in caplog.text
    assert (world.infer("m"), world.states("m"), len(world.hosts)) == (11, [(1, "SERVING")], 1)


class FaultyScheduler:
    def __init__(self, method):
        self.method = method

    @hookimpl
    def despina_scheduler(self, next):
        self.scheduler = next

    def arm(self):
        setattr(self.scheduler, self.method, lambda *arguments: 1 / 0)


@pytest.mark.parametrize("method", ["add_instance", "instance_up", "retire_instance"])
def test_a_scheduler_that_raises_does_not_stop_a_resize(world, method, caplog):
    world.write("m", {1: 10})
    world.start(plugin := FaultyScheduler(method), load_model="m")
    plugin.arm()
    for count in (3, 1):
        world.write("m", {}, f"instance_group {{ count: {count} }}")
        world.load("m")
        assert (world.infer("m"), world.states("m"), len(world.hosts)) == (10, [(1, "SERVING")], count)
    assert "the scheduler Fifo of model 'm' raised ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("method", ["stop_delaying", "expire", "drop_all"])
def test_a_scheduler_that_raises_does_not_stop_an_unload(world, method, caplog):
    world.write("m", {1: 10})
    world.start(plugin := FaultyScheduler(method), load_model="m")
    plugin.arm()
    world.unload("m")
    assert (world.states("m"), world.hosts) == ([], [])
    assert "the scheduler Fifo of model 'm' raised ZeroDivisionError" in caplog.text


def test_a_scheduler_that_raises_does_not_stop_the_servers_drain(world):
    world.write("m", {1: 10})
    world.start(plugin := FaultyScheduler("stop_delaying"), load_model="m")
    plugin.arm()
    assert world.spawn(world.engine.wind_down(time.monotonic() + 60)).result() is None
    assert world.infer("m") == 10


def test_a_plugin_that_cannot_explain_a_failure_does_not_hide_it(world, faulty, caplog):
    faulty.method = "explain"
    world.write("m", {1: 11}, broken=[1])
    with pytest.raises(Error, match="its weights are broken"):
        world.load("m")
    assert BLAMED in caplog.text


@pytest.mark.parametrize(
    ("chosen", "fault"),
    [
        (VersionSelection([1], 2), "makes version 2 live"),
        (VersionSelection([], 1), "makes version 1 live"),
        (VersionSelection([1, 5], 1), "selects version 5, which has no folder"),
        ([1], "returned a list"),
    ],
)
def test_a_selection_that_could_not_be_published_is_refused(world, faulty, chosen, fault):
    faulty.chosen = chosen
    with pytest.raises(Error, match=rf"plugin 'Faulty' \(a test\) {fault}"):
        world.load("m")
    assert world.infer("m") == 10


def test_a_clean_up_that_raises_does_not_keep_the_other_folders(world, tmp_path, caplog):
    async def refuse():
        raise Error("it is in use")

    world.write("m", {1: 10})
    world.start(load_model="m")
    record = world.registry.records["m"]
    record.scratch |= {tmp_path / "one": refuse, tmp_path / "two": refuse}
    world.unload("m")
    assert record.scratch == {} and caplog.text.count("could not be removed") == 2
