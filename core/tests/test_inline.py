"""A quick model moves to the event loop, and a slow batch sends it back."""

import sys
import threading
import time

import numpy as np
import pytest

from despina import Server
from despina.backend import TensorModel
from despina.hosting.inline import InlinePolicy
from despina.plugins import BackendSpec, hookimpl
from despina.testing import write_model


class Where(TensorModel):
    runs_on_any_thread = True

    def run(self, inputs, outputs):
        time.sleep(inputs["seconds"].item())
        return {"on_loop": np.array([threading.current_thread().name == "despina"])}


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    monkeypatch.setitem(sys.modules, "where", sys.modules[__name__])


class Plugin:
    @hookimpl
    def despina_backends(self):
        return [BackendSpec("where", "where:Where", filenames=("model.txt",))]


def places(tmp_path, seconds, dims=1, limit=200_000):
    config = f"""
        input {{ name: "seconds" data_type: TYPE_FP64 dims: {dims} }}
        output {{ name: "on_loop" data_type: TYPE_BOOL dims: 1 }}
    """
    write_model(tmp_path, "where", config, {"1/model.txt": "unused"})
    with Server(tmp_path, plugins=[Plugin()], inline_below_us=limit) as server:
        return [server.infer("where", {"seconds": [float(each)]})["on_loop"].item() for each in seconds]


def test_it_moves_after_a_run_of_quick_batches_and_back_after_a_slow_one(tmp_path):
    assert places(tmp_path, [0] * 40 + [2.3, 0]) == [False] * 32 + [True] * 9 + [False]


@pytest.mark.parametrize("options", [{"limit": 0}, {"dims": -1}])
def test_not_when_turned_off_or_when_shapes_vary(tmp_path, options):
    assert not any(places(tmp_path, [0] * 40, **options))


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
