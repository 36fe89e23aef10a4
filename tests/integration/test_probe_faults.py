"""A backend that misbehaves as it loads. One that fails on the probe's made-up rows still serves, unbatched."""

import pytest

from despina import Error, Server
from despina.engine.models import loader, row_probe
from despina.testing import write_model

BACKEND = """
import os
import threading

from despina.backend import TensorModel, TensorSpec, complete_config
from despina.plugins import BackendSpec, hookimpl


@hookimpl
def despina_backends():
    return [BackendSpec("touchy", "touchy_backend:Touchy", filenames=("fault.txt",))]


class Touchy(TensorModel):
    @classmethod
    def describe(cls, context):
        return complete_config(context, [TensorSpec("x", "FP64", (-1, 1))], [TensorSpec("y", "FP64", (-1, 1))])

    def metadata(self):
        return {"template": b"raw"} if self.context.file.read_text() == "bytes" else {}

    def run(self, inputs, outputs):
        if inputs["x"].min() < -100:
            if self.context.file.read_text() == "crash":
                os._exit(1)
            threading.Event().wait()
        return {"y": 2 * inputs["x"]}
"""


CONFIG = 'parameters { key: "despina.hosting" value { string_value: "process" } }'


@pytest.fixture(autouse=True)
def backend(tmp_path, monkeypatch):
    record = {"METADATA": "Name: touchy\nVersion: 1\n", "entry_points.txt": "[despina]\ntouchy = touchy_backend"}
    write_model(tmp_path / "site", "touchy-1.dist-info", None, record)
    (tmp_path / "site/touchy_backend.py").write_text(BACKEND)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))


def test_metadata_that_json_cannot_hold_is_refused(tmp_path):
    write_model(tmp_path / "models", "m", CONFIG, {"1/fault.txt": "bytes"})
    with (
        pytest.raises(Error, match="plain data that JSON can hold: a value of type bytes"),
        Server(tmp_path / "models"),
    ):
        pass


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_the_model_serves_all_the_same(tmp_path, monkeypatch, fault):
    if fault == "hang":
        monkeypatch.setattr(row_probe, "_PROBE_SECONDS", 0.5)
        monkeypatch.setattr(loader, "_ABANDON_TIMEOUT", 0.5)
    write_model(tmp_path / "models", "m", CONFIG, {"1/fault.txt": fault})
    with Server(tmp_path / "models") as server:
        assert "dynamic_batching" not in server.config("m")
        assert server.infer("m", {"x": [[1.0], [2.0]]})["y"].tolist() == [[2], [4]]
