"""An ensemble's second step starts on its first's preview. The hosts are fake, and so is the clock."""

import numpy as np
import pytest
from support import fake_engine

from despina.base.errors import Cancelled, Error, Unavailable
from despina.base.records import Response
from despina.hosting.runner import Started
from despina.ipc.previews import LOST, Preview, PreviewedOutputs


class PipelinedHost(fake_engine.FakeHost):
    pid = 1
    held = 0
    """How many previews it has not been told to release."""

    async def start(self, spec):
        await super().start(spec)
        return Started(metadata={}, overlaps=True, takes_device_tensors=True)

    def announce(self):
        def release():
            self.held -= 1

        self.held += 1
        self.batch[0].on_preview(PreviewedOutputs(self.batch[0], {"Y": ("INT32", (1, 1))}, self.pid, release))
        self.world.settle()

    def end(self, error=None):
        if error is None:
            self.finish()
        else:
            self.batch = []
            self.instance.batch_done([Response(error=error)], (0, 1000, 0))
        self.world.settle()

    @property
    def input(self):
        (request,) = self.batch
        return request.inputs["X"]


@pytest.fixture
def serve(world, monkeypatch):
    def serve(config=""):
        monkeypatch.setattr(fake_engine, "FakeHost", PipelinedHost)
        world.write("first", {1: 10})
        world.write("second", {1: 20}, config)
        world.write_ensemble("both", "first", "second")
        assert world.start(load_model="both") == {}
        return sorted(world.hosts, key=lambda host: host.name)

    return serve


@pytest.fixture
def started(world, serve):
    first, second = serve()
    sent = world.send("both")
    first.announce()
    assert isinstance(second.input, Preview)
    return first, second, sent


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_answer_waits_for_both_steps_and_the_preview_is_kept_as_long(started, order):
    first, _, sent = started
    started[order[0]].end()
    assert (sent.responses, first.held) == ([], 1)
    started[order[1]].end()
    assert (sent.tag, first.held) == (20, 0)


def test_a_result_is_discarded_if_the_step_before_it_fails(started):
    first, second, sent = started
    second.end()
    first.end(Error("a kernel faulted"))
    assert ("a kernel faulted" in sent.error.message, sent.responses[0].outputs, first.held) == (True, {}, 0)


@pytest.mark.parametrize("refused_first", [True, False])
def test_a_step_whose_preview_is_lost_runs_again_on_the_finished_tensor(started, refused_first):
    first, second, sent = started
    endings = [lambda: second.end(Unavailable(LOST)), first.end]
    for end in endings if refused_first else reversed(endings):
        end()
    assert second.input.tolist() == [[10]]
    second.end()
    assert (sent.tag, first.held) == (20, 0)


def test_a_result_is_discarded_if_the_step_before_it_is_repeated(started):
    first, second, sent = started
    second.end()
    first.announce()
    first.end()
    assert (sent.responses, second.input.tolist(), first.held) == ([], [[10]], 0)


def test_a_step_that_is_still_queued_gets_the_finished_tensor_and_frees_the_preview(world, serve):
    first, second = serve("dynamic_batching {}")
    world.send("second")
    sent = world.send("both")
    first.announce()
    first.end()
    assert first.held == 0
    second.end()
    assert np.array_equal(second.input.latest(), [[10]])
    second.end()
    assert sent.tag == 20


def test_cancelling_reaches_the_early_step(world, started):
    first, second, sent = started
    world.engine.cancel(sent.request)
    assert (second.batch[0].cancelled, first.held) == (True, 0)
    first.end()
    assert isinstance(sent.error, Cancelled)
    second.end()


def test_a_hang_is_the_earlier_steps_until_that_has_ended(world, started):
    def stuck():
        world.advance(3000)
        return [world.index(name)[0][-1].startswith("stuck") for name in ("first", "second")]

    assert stuck() == [True, False]
    started[0].end()
    assert stuck() == [False, True]


@pytest.mark.parametrize("reason", ["another worker", "a deadline", "an interceptor"])
def test_no_preview_is_asked_for_a_step_that_cannot_take_it(world, serve, reason):
    deadline = 'parameters { key: "despina.execution_deadline_ms" value { string_value: "500" } }'
    first, second = serve(deadline if reason == "a deadline" else "")
    if reason == "another worker":
        second.pid = 2
    elif reason == "an interceptor":
        world.engine.registry.find("second").entry_point = lambda request: None
    world.send("both")
    assert not first.batch[0].preview_key
