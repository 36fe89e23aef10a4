"""Schedulers and storage schemes as plugins: Despina's own turned off or combined, and a stranger's put in."""

from time import monotonic_ns

import numpy as np
import pytest
import tritonclient.http
from tritonclient.utils import InferenceServerException

from despina import Error, Server
from despina.frontends.endpoints import server_metadata
from despina.plugins import hookimpl
from despina.plugins.errors import Cancelled
from despina.plugins.gateway import Request
from despina.plugins.repository import ModelSource, Repository, StoredModel, fingerprint, stamp
from despina.plugins.scheduling import Scheduler
from despina.server.plugins import load_plugins
from despina.testing import ServerProcess, write_model

TENSORS = """
backend: "python" max_batch_size: 4
input { name: "x" data_type: TYPE_INT32 dims: -1 }
output { name: "y" data_type: TYPE_INT32 dims: -1 }
"""
ECHO = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        inputs = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor("y", x + x.shape[1])]) for x in inputs]
"""


def parameters(**values):
    return "".join(f'parameters {{ key: "despina.{k}" value {{ string_value: "{v}" }} }}' for k, v in values.items())


PADDED = "dynamic_batching {} " + parameters(pad="x=0", trim="y=x", pad_max_waste=1)
TARGETED = "dynamic_batching {} " + parameters(latency_target_ms=600_000)


def model(tmp_path, config=""):
    return write_model(tmp_path, "m", TENSORS + config, {"1/model.py": ECHO})


def zeros(length):
    return {"x": np.zeros((1, length), np.int32)}


class Stack(Scheduler):
    def __init__(self):
        super().__init__()
        self.requests = []

    def __len__(self):
        return len(self.requests)

    def append(self, request, now):
        self.requests.append(request)

    def next_batch(self, instance, now):
        self.cuts["stack"] += 1
        return [self.requests.pop()] if self.requests else []

    def cancel(self, request):
        if request in self.requests:
            self.requests.remove(request)
            self.dropped.append((request, Cancelled("cancelled")))

    def drop_all(self, error):
        self.dropped += [(request, error) for request in self.requests]
        self.requests = []


class Stacking:
    @hookimpl
    def despina_scheduler(self):
        self.scheduler = Stack()
        return self.scheduler


def test_a_plugins_scheduler_needs_only_the_abstract_methods(tmp_path):
    with Server(model(tmp_path), plugins=[plugin := Stacking()]) as server:
        assert server.infer("m", zeros(2))["y"].tolist() == [[2, 2]]
    assert plugin.scheduler.cuts["stack"] == 1


@pytest.mark.parametrize("config", [PADDED, TARGETED], ids=["padding", "latency_target"])
def test_a_policy_refuses_a_model_whose_batcher_is_replaced(tmp_path, config):
    with pytest.raises(Error, match="needs the dynamic batcher, which a plugin has replaced"):
        Server(model(tmp_path, config), plugins=[Stacking()]).start()


@pytest.mark.parametrize(
    ("plugin", "config", "words"),
    [
        ("padding", PADDED, "unknown parameter 'despina"),
        ("latency_target", TARGETED, "unknown parameter 'despina.latency_target_ms'"),
        ("sequences", "sequence_batching {}", "'sequence_batching' is not supported"),
    ],
    ids=["padding", "latency_target", "sequences"],
)
def test_a_config_that_needs_a_disabled_plugin_is_refused(tmp_path, plugin, config, words):
    with pytest.raises(Error, match=f"{words}.*disabled plugins: {plugin}"):
        Server(model(tmp_path, config), disable_plugin=plugin).start()


def test_the_metadata_lists_sequences_only_with_their_plugin():
    assert "sequence" in server_metadata("despina", load_plugins())["extensions"]
    assert "sequence" not in server_metadata("despina", load_plugins(["sequences"]))["extensions"]


def test_poll_mode_is_refused_without_its_plugin(tmp_path):
    with pytest.raises(Error, match=r"poll needs the plugin 'polling' \(disabled plugins: polling\)"):
        Server(model(tmp_path), model_control_mode="poll", disable_plugin="polling").start()


def test_classes_are_refused_without_their_plugin(tmp_path):
    with (
        ServerProcess(model(tmp_path), "--disable-plugin=classification") as server,
        tritonclient.http.InferenceServerClient(server.http) as client,
    ):
        assert "classification" not in client.get_server_metadata()["extensions"]
        tensor = tritonclient.http.InferInput("x", [1, 2], "INT32").set_data_from_numpy(zeros(2)["x"])
        assert client.infer("m", [tensor]).as_numpy("y").tolist() == [[2, 2]]
        with pytest.raises(InferenceServerException, match="needs the plugin 'classification'"):
            client.infer("m", [tensor], outputs=[tritonclient.http.InferRequestedOutput("y", class_count=1)])


def test_padding_and_a_latency_target_work_on_one_model(tmp_path):
    class Watcher:
        @hookimpl
        def despina_scheduler(self, next):
            self.batcher = next

    config = TENSORS.replace("max_batch_size: 4", "max_batch_size: 8") + PADDED + parameters(latency_target_ms=600_000)
    with Server(write_model(tmp_path, "m", config, {"1/model.py": ECHO}), plugins=[watcher := Watcher()]) as server:
        assert server.infer("m", zeros(3))["y"].tolist() == [[3, 3, 3]]
    # The target has now seen one batch of one row, and so lets the next have four, though the config allows eight.
    batcher, requests = watcher.batcher, []
    for length in (1, 5, 2, 3, 4):
        requests.append(Request("m", "1", zeros(length)))
        requests[-1].key, requests[-1].arrived = ((length,),), monotonic_ns()
        batcher.append(requests[-1], monotonic_ns())
    assert batcher.next_batch(0, monotonic_ns()) == [requests[0], *requests[2:]]
    assert requests[0].inputs["x"].shape == (1, 4)


class FolderModel(StoredModel):
    def __init__(self, url, folder):
        super().__init__(folder.name, url, f"{url}/{folder.name}")
        self.source = ModelSource(folder.name, folder, folder.parent)

    def stamp(self):
        return stamp(self.source)

    def fingerprint(self, version):
        return fingerprint(self.source, version)

    def open(self):
        return self.source

    def write(self, name, content):
        raise Error("it is read-only")


class Shelf(Repository):
    name = "my-shelf://one"

    def __init__(self, folder):
        self.model = FolderModel(self.name, folder)

    @hookimpl
    def despina_repository(self, url):
        return self if url == self.name else None

    def models(self):
        return [self.model]

    def find(self, name):
        return [self.model] if name == self.model.name else []


def test_a_plugin_adds_a_storage_scheme(tmp_path):
    with Server(Shelf.name, plugins=[Shelf(model(tmp_path))]) as server:
        assert server.infer("m", zeros(1))["y"].tolist() == [[1]]


def test_a_plugin_says_where_a_named_model_is(tmp_path):
    class Names:
        @hookimpl
        def despina_model_path(self, path):
            return model(tmp_path) if path == "a name" else None

    with Server("a name", plugins=[Names()]) as server:
        assert server.infer("m", zeros(1))["y"].tolist() == [[1]]
    with pytest.raises(Error, match="a name does not exist"):
        Server(model_repository="a name", plugins=[Names()]).start()


def test_a_scheme_that_no_plugin_reads_is_refused():
    with pytest.raises(Error, match=r"^s3:// repositories are not supported.*disabled plugins: cloud_storage"):
        Server("s3://127.0.0.1:9/bucket", disable_plugin="cloud_storage").start()
