"""An unloaded model's weights are freed at once, and not whenever the garbage collector next runs."""

import gc
import sys
import weakref

import pytest

from despina import Server
from despina.backend import TensorModel
from despina.plugins import BackendSpec, hookimpl
from despina.testing import write_model

CONFIG = """
    input { name: "x" data_type: TYPE_FP64 dims: 1 }
    output { name: "y" data_type: TYPE_FP64 dims: 1 }
"""
alive = weakref.WeakSet()


class Plain(TensorModel):
    def __init__(self, context):
        super().__init__(context)
        alive.add(self)

    def run(self, inputs, outputs):
        return {"y": inputs["x"]}


class Cyclic(Plain):
    def __init__(self, context):
        super().__init__(context)
        self.callback = self.run


class Plugin:
    def __init__(self, target):
        self.target = target

    @hookimpl
    def despina_backends(self):
        return [BackendSpec("kept", f"kept:{self.target}", filenames=("model.txt",))]


@pytest.mark.parametrize(("target", "collections"), [("Plain", 0), ("Cyclic", 1)])
def test_a_closed_model_is_freed_and_only_a_cycle_costs_a_collection(tmp_path, monkeypatch, target, collections):
    monkeypatch.setitem(sys.modules, "kept", sys.modules[__name__])
    collect, calls = gc.collect, []
    monkeypatch.setattr(gc, "collect", lambda: calls.append(collect()))
    write_model(tmp_path, "m", CONFIG, {"1/model.txt": b"weights"})
    gc.disable()
    try:
        with Server(tmp_path, plugins=[Plugin(target)]) as server:
            assert server.infer("m", {"x": [2.0]})["y"] == 2
            assert len(alive) == 1
        assert (len(alive), len(calls)) == (0, collections)
    finally:
        gc.enable()
