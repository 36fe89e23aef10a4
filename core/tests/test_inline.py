"""A quick model moves to the event loop, and a slow batch sends it back."""

import sys
import threading
import time

import numpy as np
import pytest

from despina import InvalidArgument, Server
from despina.backend import TensorModel
from despina.base.records import Request
from despina.hosting.inline import InlinePolicy, QuickShapes
from despina.plugins import BackendSpec, hookimpl
from despina.testing import write_model


class Where(TensorModel):
    runs_on_any_thread = True

    def run(self, inputs, outputs):
        seconds = inputs["seconds"][0]
        if seconds < 0:
            raise InvalidArgument(f"refused in {threading.current_thread().name}")
        started = time.thread_time()
        while time.thread_time() - started < seconds:
            pass
        return {"on_loop": np.array([threading.current_thread().name == "despina"])}


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    monkeypatch.setitem(sys.modules, "where", sys.modules[__name__])


class Plugin:
    @hookimpl
    def despina_backends(self):
        return [BackendSpec("where", "where:Where", filenames=("model.txt",))]


def serve(tmp_path, dims=1, limit=200_000):
    config = f"""
        input {{ name: "seconds" data_type: TYPE_FP64 dims: {dims} }}
        output {{ name: "on_loop" data_type: TYPE_BOOL dims: 1 }}
    """
    write_model(tmp_path, "where", config, {"1/model.txt": "unused"})
    return Server(tmp_path, plugins=[Plugin()], inline_below_us=limit)


def on_loop(server, seconds=0, length=1):
    return server.infer("where", {"seconds": [float(seconds)] * length})["on_loop"].item()


def test_it_moves_after_a_run_of_quick_batches_and_back_after_a_slow_one(tmp_path):
    with serve(tmp_path) as server:
        assert [on_loop(server, each) for each in [0] * 40 + [2.3, 0]] == [False] * 32 + [True] * 9 + [False]


def test_not_when_turned_off(tmp_path):
    with serve(tmp_path, limit=0) as server:
        assert not any(on_loop(server) for _ in range(40))


def test_where_shapes_vary_only_those_that_have_been_quick_move(tmp_path):
    with serve(tmp_path, dims=-1) as server:
        assert [on_loop(server, length=9) for _ in range(34)] == [False] * 32 + [True] * 2
        assert [on_loop(server, length=2) for _ in range(2)] == [False, True]
        assert [on_loop(server, 0.25, length=3) for _ in range(2)] == [False, False]
        assert on_loop(server, length=9)


def test_a_quick_failure_does_not_show_that_a_shape_is_quick(tmp_path):
    with serve(tmp_path, dims=-1) as server:
        assert [on_loop(server) for _ in range(33)][-1]
        with pytest.raises(InvalidArgument, match="refused in where"):
            on_loop(server, -1, length=2)
        assert not on_loop(server, length=2)


def test_the_shapes_that_are_kept_are_few():
    def batch(length):
        return [Request("where", "", {"seconds": np.broadcast_to(0, length)})]

    shapes = QuickShapes()
    for length in range(5000):
        shapes.add(batch(length))
    assert shapes.covers(batch(4999))
    assert not shapes.covers(batch(4999) + batch(0))


def test_a_model_that_is_often_slow_seldom_blocks_the_loop():
    pace, blocked = InlinePolicy(200), 0
    for number in range(100_000):
        slow = number % 100 == 99
        blocked += slow and pace.quick
        pace.observe(*[5000 if slow else 10] * 2)
    assert blocked == 1


@pytest.mark.parametrize(("times", "stays"), [([1000, *[10] * 5] * 100, True), ([300] * 20, False), ([2200], False)])
def test_slow_batches_move_it_back_only_if_quick_ones_do_not_make_up_for_them(times, stays):
    policy = InlinePolicy(200)
    for each in [10] * 32 + times:
        policy.observe(each, each)
    assert policy.quick == stays
