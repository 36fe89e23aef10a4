"""A backend that says nothing of its safety, and whose models crash, hang or hold the GIL when they are asked to."""

import ctypes
import os
import time
from pathlib import Path

import numpy as np

from despina.backend import TensorModel
from despina.plugins import BackendSpec, hookimpl

ANSWER, CRASH, HANG, WAIT = range(4)
"""What the input `x` asks for. `WAIT` answers once the file `go` is in the folder of `signals`."""

CONFIG = """backend: "faulty"
input { name: "x" data_type: TYPE_INT32 dims: 1 }
output { name: "pid" data_type: TYPE_INT64 dims: 1 }
output { name: "weights" data_type: TYPE_UINT64 dims: 1 }
"""


class Faulty(TensorModel):
    def __init__(self, context):
        super().__init__(context)
        self._signals = Path(context.settings["signals"])
        self._weights = context.shared("weights", object)
        if context.parameter("crash_at_load", False):
            ctypes.string_at(0)
        if seconds := context.parameter("hold_gil", 0):
            ctypes.PyDLL(None).sleep(seconds)

    def run(self, inputs, outputs):
        order = inputs["x"].item()
        if order == CRASH:
            ctypes.string_at(0)
        if order in (HANG, WAIT):
            (self._signals / f"{self.context.name} is running").touch()
        while order == HANG or (order == WAIT and not self._may_go()):
            time.sleep(0.01)
        return {"pid": np.array([os.getpid()]), "weights": np.array([id(self._weights)], np.uint64)}

    def _may_go(self):
        """`go` has the id of a process in which the wait does not end."""
        go = self._signals / "go"
        return go.exists() and go.read_text() not in ("", str(os.getpid()))


@hookimpl
def despina_backends():
    return [BackendSpec("faulty", "support.faulty_backend:Faulty", filenames=("model.txt",), settings=("signals",))]


def install(site):
    """Make it an installed plugin for a server with the environment that is returned."""
    info = site / "faulty-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[despina]\nfaulty = support.faulty_backend\n")
    return {"PYTHONPATH": os.pathsep.join([str(site), str(Path(__file__).parents[1])])}
