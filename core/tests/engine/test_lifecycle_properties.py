"""Random histories of a server, checked against `Reference`, a model of what should serve."""

import contextlib
import itertools
import sys
import tempfile
import time

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.fake_engine import ALL_VERSIONS, SEQUENCES, World

from despina.base.control import LoadModel, ModelReady, RepositoryIndex, ServerReady, UnloadModel
from despina.base.errors import NotFound
from despina.base.records import Request
from despina.builtin.rollouts.calls import PromoteVersion, StageVersion
from despina.engine.models.states import State

# `e` is an ensemble of `a` and then `b`, and `s` takes sequences. A tag is the number that a version answers with.
MEMBERS = ("a", "b")
PLAIN = (*MEMBERS, "s")
FLAGS = {
    "explicit": {"load_model": "*"},
    "poll": {"model_control_mode": "poll", "repository_poll_secs": 100},
    "on demand": {"load_on_demand": True},
}
BROKEN = 0

names, versions = st.sampled_from(PLAIN), st.integers(1, 3)
any_name = st.sampled_from((*PLAIN, "e"))


def tag_of(model):
    return model.instances[0].host.tag


class Reference:
    """One model, as if every change took no time."""

    def __init__(self):
        self.files, self.serving = {}, {}
        """Each version's tag."""
        self.rollout = None
        """The live version and the staged one."""
        self.history = [{}]
        """Every value of `serving` since the last check."""

    @property
    def live(self):
        return self.rollout[0] if self.rollout else max(self.serving)

    def unversioned_tags(self):
        return {self.serving[number] for number in self.rollout or [self.live] if number in self.serving}

    def serve(self, serving):
        self.serving = serving
        self.history.append(serving)

    def load(self, rollout=None):
        rollout = rollout or self.rollout
        if not self.files or BROKEN in self.files.values() or (rollout and rollout[0] not in self.files):
            return False
        self.rollout = rollout
        self.serve(dict(self.files))
        return True

    def unload(self):
        self.rollout = None
        self.serve({})
        return True


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, mode):
        super().__init__()
        self.mode = mode
        self.stack = contextlib.ExitStack()
        self.world = self.stack.enter_context(World(self.stack.enter_context(tempfile.TemporaryDirectory())))
        self.models = {name: Reference() for name in PLAIN}
        self.ensemble_wanted = False
        self.tags, self.sequence_ids = itertools.count(1), itertools.count(1)
        self.held = None
        """The model whose build is being held up."""
        self.queued = []
        """The calls for that model, each with what it will do to the reference."""
        self.sent = []
        """Every accepted request, with the tags that may answer it."""
        self.sequences = {}
        """The tag that each open sequence started on."""
        self.crashed = set()
        self.seen = {name: [] for name in PLAIN}

    @initialize()
    def start(self):
        for name in PLAIN:
            self.write(name, 1, broken=False)
        self.world.write_ensemble("e", *MEMBERS)
        # Batches wait here for as long as a run likes, and that is no hang.
        assert self.world.start(hang_timeout_secs=0, **FLAGS[self.mode]) == {}
        self.world.loop.after_turn = self.after_each_turn
        if self.mode != "on demand":
            self.load_ensemble(MEMBERS)
            self.models["s"].load()

    # The repository changes.

    @rule(name=names, version=versions, broken=st.sampled_from([False, False, True]))
    def write(self, name, version, broken):
        if name != self.held:
            tag = self.models[name].files[version] = BROKEN if broken else next(self.tags)
            config = ALL_VERSIONS + (SEQUENCES if name == "s" else "")
            self.world.write(name, {version: tag}, config, [version] if broken else [])

    @rule(name=names, version=versions)
    def remove(self, name, version):
        """The model's folder goes with its last version."""
        files = self.models[name].files
        if name != self.held and version in files:
            del files[version]
            self.world.remove(f"{name}/{version}" if files else name)

    @rule(name=names, version=versions, broken=st.booleans())
    def deploy(self, name, version, broken):
        self.write(name, version, broken)
        if self.mode == "poll":
            self.wait()
        else:
            self.load(name)

    @rule()
    def wait(self):
        """Long enough for two polls, for a restart, and for records to be forgotten."""
        self.world.advance(110)
        if self.mode == "poll":
            for model in self.models.values():
                if model.files:
                    model.load()
                else:
                    model.unload()

    # Control calls.

    def change(self, name, call, effect):
        reply = self.world.begin(call)
        if name == self.held:
            self.queued.append((reply, effect))
        else:
            assert (reply.exception(0) is None) == effect(), reply.exception(0)

    @property
    def ensemble_serves(self):
        return self.ensemble_wanted and all(self.models[name].serving for name in MEMBERS)

    def load_ensemble(self, members):
        self.ensemble_wanted = True
        if all(self.models[name].files or self.models[name].serving for name in MEMBERS):
            for name in members:
                self.models[name].load()
        return self.ensemble_serves

    @precondition(lambda self: self.mode != "poll")
    @rule(name=any_name)
    def load(self, name):
        if name != "e":
            self.change(name, LoadModel(name), self.models[name].load)
        elif self.held is None:
            self.change(name, LoadModel(name), lambda: self.load_ensemble(MEMBERS))

    @precondition(lambda self: self.mode != "poll")
    @rule(name=any_name)
    def unload(self, name):
        if name != "e":
            self.change(name, UnloadModel(name), self.models[name].unload)
        else:
            self.world.unload(name)
            self.ensemble_wanted = False

    @precondition(lambda self: self.mode != "poll" and self.held is None)
    @rule(name=names, version=versions, broken=st.booleans())
    def begin_slow_load(self, name, version, broken):
        self.write(name, version, broken)
        self.held = name
        self.world.slow_down(name)
        self.load(name)
        if self.queued[0][0].done():  # It was refused before any build.
            self.end_slow_load()

    @precondition(lambda self: self.held is not None)
    @rule()
    def end_slow_load(self):
        self.world.speed_up(self.held)
        for reply, effect in self.queued:
            assert (reply.exception(0) is None) == effect(), reply.exception(0)
        self.held, self.queued = None, []

    @precondition(lambda self: self.mode == "on demand" and self.held is None)
    @rule(name=any_name)
    def evict(self, name):
        record = self.world.registry.record(name)
        if record is not None and record.serving and not self.world.registry.ensembles_using(record):
            self.world.engine.models.evict(record, "evicted")
            self.world.settle()
            if name == "e":
                self.ensemble_wanted = False
            else:
                self.models[name].serve({})

    @rule(name=names, version=versions, promote=st.booleans())
    def roll_out(self, name, version, promote):
        model = self.models[name]
        if name == self.held or not model.serving or version == model.live:
            return
        call = PromoteVersion(name, False, version) if promote else StageVersion(name, False, version, 0.5, 0)
        rollout = (version, None) if promote else (model.live, version)
        self.change(name, call, lambda: version in model.files and model.load(rollout))

    # Traffic.

    def send(self, name, **fields):
        """Returns the request if a model has taken it."""
        model = self.models["b" if name == "e" else name]

        def serves():
            return self.ensemble_serves if name == "e" else bool(model.serving)

        if self.mode == "on demand" and not serves():
            if self.held is not None:
                return None
            self.wait()  # A failed load is not tried again at once.
            if name == "e":
                self.load_ensemble([member for member in MEMBERS if not self.models[member].serving])
            else:
                model.load()
        try:
            sent = self.world.send(name, **fields)
        except NotFound:
            assert not serves()
            return None
        self.sent.append((sent, model.unversioned_tags() if serves() else set()))
        return sent if serves() else None

    @rule(name=st.sampled_from((*MEMBERS, "e")))
    def request(self, name):
        self.send(name)

    @precondition(lambda self: len(self.sequences) < 3)
    @rule()
    def start_sequence(self):
        number = next(self.sequence_ids)
        if sent := self.send("s", sequence_id=number, sequence_start=True):
            self.sequences[number] = tag_of(sent.request.owner)

    @precondition(lambda self: self.sequences)
    @rule(end=st.booleans())
    def continue_sequence(self, end):
        number = min(self.sequences)
        tag = self.sequences.pop(number) if end else self.sequences[number]
        self.sent.append((self.world.send("s", sequence_id=number, sequence_end=end), {tag}))

    @rule(choice=st.integers(0, 3), cancel=st.booleans())
    def finish_batch(self, choice, cancel):
        if busy := [host for host in self.world.hosts if host.batch]:
            host = busy[choice % len(busy)]
            if cancel and host.name != "s":
                for sent, _ in self.sent[-2:]:
                    if sent.request.model != "s":
                        self.world.engine.cancel(sent.request)
            host.finish()
            self.world.settle()

    @rule(name=st.sampled_from(MEMBERS))
    def crash(self, name):
        """Only a host whose files are unchanged, since a fake one restarts from the repository itself."""
        hosts = [
            host for host in self.world.hosts if host.name == name and host.tag in self.models[name].files.values()
        ]
        if hosts and name != self.held:
            self.crashed.update(
                sent for sent, _ in self.sent if sent.request.model in (name, "e") and not sent.responses
            )
            hosts[0].kill("it crashed")
            self.wait()

    # What must always hold.

    def after_each_turn(self):
        for name in PLAIN:
            record = self.world.registry.records.get(name)
            if record is not None:
                assert record.serving == {each.number: each.model for each in record.in_state(State.SERVING)}
            routed = {}
            for version in (1, 2, 3):
                with contextlib.suppress(NotFound):
                    model = self.world.registry.route(Request(name, str(version), {}))
                    assert model is record.serving[version]
                    routed[version] = tag_of(model)
            if routed not in self.seen[name]:
                self.seen[name].append(routed)

    @invariant()
    def routes_have_led_only_to_whole_sets_of_versions(self):
        for name, model in self.models.items():
            assert self.world.serving(name) == model.serving
            assert [each for each in self.seen[name] if each not in model.history] == []
            self.seen[name], model.history = [], [model.serving]
            if model.serving:
                assert tag_of(self.world.registry.route(Request(name, "", {}))) in model.unversioned_tags()
        assert self.world.registry.serves("e") == self.ensemble_serves

    @invariant()
    def requests_end_once_and_on_the_right_version(self):
        for sent, tags in self.sent:
            assert len(sent.responses) == (sent.request.owner is None)
            if sent.responses and sent.error is None:
                assert sent.tag in tags
            elif sent.responses:
                assert not tags or sent.request.cancelled or (sent in self.crashed and "crashed" in sent.error.message)

    @invariant()
    def hosts_run_only_for_versions_that_need_them(self):
        assert self.world.interrupted == []
        records = self.world.registry.records
        for record in records.values():
            for version in record.versions:
                if version.state is State.DRAINING:
                    assert version.model.busy
                else:
                    assert version.state is State.SERVING or record.name == self.held
        built = {
            each.host for name in records.keys() - {"e"} for model in records[name].built() for each in model.instances
        }
        assert built <= set(self.world.hosts)
        assert [host.name for host in self.world.hosts if host not in built] == ([self.held] if self.held else [])

    @invariant()
    def the_index_and_readiness_agree(self):
        world = self.world
        world.loop.after_turn = lambda: None  # These calls change nothing.
        rows = world.call(RepositoryIndex())
        expected = {(name, number) for name, model in self.models.items() for number in model.serving}
        if self.ensemble_serves:
            expected.add(("e", 1))
        assert {(row["name"], int(row["version"])) for row in rows if row.get("state") == "READY"} == expected
        for row in rows:
            if row.get("state") in ("LOADING", "UNLOADING"):
                states = {state for number, state in world.states(row["name"]) if str(number) == row["version"]}
                assert states & ({"LOADING", "WARM"} if row["state"] == "LOADING" else {"DRAINING"})
        for name, model in self.models.items():
            if model.serving or self.mode != "on demand":
                assert world.call(ModelReady(name)) == bool(model.serving)
        if self.ensemble_serves and self.models["s"].serving:
            assert world.call(ServerReady())
        world.loop.after_turn = self.after_each_turn

    def shut_down(self):
        if self.held is not None:
            self.end_slow_load()
        while self.sequences:
            self.continue_sequence(end=True)
        draining = self.world.spawn(self.world.engine.drain(time.monotonic() + 3600))
        self.world.finish()
        assert draining.done() and all(sent.responses for sent, _ in self.sent)
        self.requests_end_once_and_on_the_right_version()
        self.hosts_run_only_for_versions_that_need_them()
        self.world.stop()
        assert self.world.clock.running_timers == 0

    def teardown(self):
        with self.stack:
            if self.world.engine is not None and sys.exc_info()[0] is None:
                self.shut_down()


@pytest.mark.parametrize("mode", FLAGS)
def test_the_engine_follows_the_reference(mode):
    """To search further, raise `max_examples`. To shorten a failing history, add `Phase.shrink`, which is slow."""
    run_state_machine_as_test(
        lambda: Lifecycle(mode), settings=settings(max_examples=12, stateful_step_count=30, phases=[Phase.generate])
    )
