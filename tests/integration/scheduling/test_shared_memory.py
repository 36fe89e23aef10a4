"""System shared memory through real servers, with tritonclient's own regions."""

import contextlib
import os
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from support.loader import tensors
from support.traffic import PATIENCE, python_model, serve
from support.triton import wait_until
from tritonclient.utils import InferenceServerException, serialize_byte_tensor
from tritonclient.utils import shared_memory as shm

DOUBLE = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        x = requests[0].inputs()[0].as_numpy()
        return [pb.InferenceResponse([pb.Tensor("Y", x + x), pb.Tensor("Z", x)])]
"""
SIZE = 4096
X = np.arange(1, 5, dtype=np.int32).reshape(1, 4)


def doubler(datatype, extra=""):
    signature = tensors("input", "X", datatype=datatype, dims=[-1])
    signature += tensors("output", "Y", "Z", datatype=datatype, dims=[-1])
    return python_model(f"max_batch_size: 1 {extra}", DOUBLE, signature)


MODELS = {
    "numbers": doubler("INT32"),
    "text": doubler("STRING"),
    "cached": doubler("INT32", "response_cache { enable: true }"),
    "recorder": python_model("max_batch_size: 1"),
}
CLASSIFY = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        best = int(7 * requests[0].inputs()[0].as_numpy().mean())
        return [pb.InferenceResponse([pb.Tensor("logits", np.eye(1, 1000, best, np.float32))])]
"""
IMAGES = tensors("input", "pixels", dims=[3, 224, 224]) + tensors("output", "logits", dims=[1000])
ONLY_DESPINA = {"resnet": python_model("max_batch_size: 1", CLASSIFY, IMAGES)}
FLAGS = ["--cache-config=local,size=1000000"]
DESPINA_FLAGS = ["--allow-client-shm=true"]


class Tenant:
    """A client with one shared memory object, registered whole as `all`."""

    def __init__(self, traffic, client, key, handle):
        self.traffic, self.client, self.key, self._handle = traffic, client, key, handle
        self.module = getattr(tritonclient, traffic.protocol)

    def put(self, array, offset=0):
        shm.set_shared_memory_region(self._handle, [array], offset)

    def get(self, offset, count=4, dtype=np.int32):
        return shm.get_contents_as_numpy(self._handle, dtype, [count], offset).tolist()

    def arguments(self, source, outputs, shape=(1, 4), datatype="INT32"):
        """A place is a region, a size and an offset. None is the wire."""
        tensor = self.module.InferInput("X", list(shape), datatype)
        tensor.set_shared_memory(*source) if source else tensor.set_data_from_numpy(X)
        wanted = [self.module.InferRequestedOutput(name) for name in outputs]
        for output, place in zip(wanted, outputs.values(), strict=True):
            if place:
                output.set_shared_memory(*place)
        return {"inputs": [tensor], "outputs": wanted}

    def infer(self, model, source, outputs, **options):
        return self.client.infer(model, **self.arguments(source, outputs, **options))

    def regions(self, name=""):
        status = self.client.get_system_shared_memory_status(name)
        if self.traffic.protocol == "http":
            return {entry["name"]: (entry["key"], entry["offset"], entry["byte_size"]) for entry in status}
        return {entry.name: (entry.key, entry.offset, entry.byte_size) for entry in status.regions.values()}


@contextlib.contextmanager
def tenancy(traffic):
    key = f"/despina-test-{uuid.uuid4().hex[:12]}"
    handle = shm.create_shared_memory_region("all", key, SIZE)
    module = getattr(tritonclient, traffic.protocol)
    try:
        with module.InferenceServerClient(getattr(traffic.server, traffic.protocol)) as client:
            client.register_system_shared_memory("all", key, SIZE)
            try:
                yield Tenant(traffic, client, key, handle)
            finally:
                client.unregister_system_shared_memory()
    finally:
        shm.destroy_shared_memory_region(handle)


@pytest.fixture
def tenant(either):
    with tenancy(either) as tenant:
        yield tenant


@pytest.fixture
def ours(despina):
    with tenancy(despina) as tenant:
        yield tenant


@contextlib.contextmanager
def refused(words):
    with pytest.raises(InferenceServerException, match=words) as caught:
        yield
    assert caught.value.status() not in ("500", "StatusCode.INTERNAL", "StatusCode.UNKNOWN")


@pytest.mark.parametrize("model", ["numbers", "cached"])
def test_tensors_pass_through_regions_at_their_offsets(tenant, model):
    for x in (X, X + 1, X):
        tenant.put(x, 5)
        result = tenant.infer(model, ("all", 16, 5), {"Y": ("all", 40, 200), "Z": None})
        assert tenant.get(196, 6) == [0, *(2 * x[0]), 0]
        assert result.as_numpy("Z").tolist() == x.tolist()
        described = result.get_output("Y")
        assert list(described["shape"] if isinstance(described, dict) else described.shape) == [1, 4]


def test_a_tensors_offset_is_relative_to_its_regions(ours):
    ours.client.register_system_shared_memory("end", ours.key, 35, offset=SIZE - 35)
    ours.put(X, SIZE - 32)
    ours.infer("numbers", ("end", 16, 3), {"Y": ("end", 16, 19)})
    assert ours.get(SIZE - 16) == [2, 4, 6, 8]


def test_an_input_on_the_wire_can_have_its_output_in_a_region(tenant):
    tenant.infer("numbers", None, {"Y": ("all", 16, SIZE - 16)})
    assert tenant.get(SIZE - 16) == [2, 4, 6, 8]


def test_strings_pass_through_regions(tenant):
    tenant.put(raw := serialize_byte_tensor(np.array([b"a\0", b"", "é".encode()], object)))
    tenant.infer("text", ("all", len(raw.item()), 0), {"Y": ("all", 100, 64)}, shape=(1, 3), datatype="BYTES")
    assert tenant.get(64, 3, np.object_) == [b"a\0a\0", b"", "éé".encode()]


def test_regions_are_listed_and_unregistered(tenant):
    # Triton lets one object have only one region.
    tenant.client.unregister_system_shared_memory()
    tenant.client.register_system_shared_memory("part", tenant.key, 100)
    assert tenant.regions() == tenant.regions("part") == {"part": (tenant.key, 0, 100)}
    with refused("shared memory region 'part' already in manager"):
        tenant.client.register_system_shared_memory("part", tenant.key, 8)
    for _ in range(2):
        tenant.client.unregister_system_shared_memory("part")
    with refused("Unable to find system shared memory region: 'part'"):
        tenant.regions("part")
    with refused("Unable to find shared memory region: 'part'"):
        tenant.infer("numbers", ("part", 16, 0), {})
    assert tenant.regions() == {}


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        (("all", 16, SIZE - 15), None, r"Invalid offset \+ byte size for shared memory region.*'all'"),
        (None, ("all", 16, SIZE - 15), r"Invalid offset \+ byte size for shared memory region.*'all'"),
        (("all", 16, SIZE + 1), None, "Invalid offset"),
        (("all", 12, 0), None, "input byte size mismatch for input 'X'"),
        (("all", 20, 0), None, "input byte size mismatch for input 'X'"),
    ],
)
def test_a_place_that_does_not_fit_is_refused(tenant, source, target, words):
    with refused(words):
        tenant.infer("numbers", source, {"Y": target})


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        (("all", 16, -16), None, "shared_memory_offset"),
        (("all", -1, 0), None, "shared_memory_byte_size"),
        (("all", 16, 2**63 - 1), None, "Invalid offset"),
        (None, ("all", 2**63 - 1, 1), "Invalid offset"),
        (None, ("all", 15, 0), r"for output 'Y' \(15 bytes\) should be at least 16 bytes"),
    ],
)
def test_a_wrong_size_or_offset_writes_nothing(ours, source, target, words):
    with refused(words):
        ours.infer("numbers", source, {"Y": target})
    assert not any(ours.get(0, SIZE // 4))


def test_a_string_that_claims_to_run_past_its_place_is_refused(ours):
    ours.put(np.array([100], np.int32))
    with refused("the data ends inside element 0"):
        ours.infer("text", ("all", 16, 0), {}, shape=(1, 1), datatype="BYTES")


@pytest.mark.parametrize(
    ("key", "size", "offset", "words"),
    [
        ("{}-absent", 8, 0, "Unable to open shared memory region"),
        ("{}/below", 8, 0, "not a valid shared memory key"),
        ("/triton_python_backend_shm_region_{}", 8, 0, "not a valid shared memory key"),
        ("{}", SIZE + 1, 0, f"is past the {SIZE} bytes"),
        ("{}", 8, SIZE - 7, f"is past the {SIZE} bytes"),
        ("{}", 0, 0, "byte_size above 0"),
    ],
)
def test_a_wrong_registration_is_refused(ours, key, size, offset, words):
    with refused(words):
        ours.client.register_system_shared_memory("wrong", key.format(ours.key.lstrip("/")), size, offset)
    assert list(ours.regions()) == ["all"]


def test_an_object_that_shrinks_fails_its_requests_and_not_the_server(ours):
    os.truncate(f"/dev/shm{ours.key}", 8)
    for source, target in ((("all", 16, 0), None), (None, ("all", 16, 0))):
        with refused("has shrunk since it was registered"):
            ours.infer("numbers", source, {"Y": target})


def test_a_region_in_use_is_closed_when_its_requests_have_ended(ours):
    traffic = ours.traffic

    def is_open():
        return f"/dev/shm{ours.key}" in [file.path for file in psutil.Process(traffic.server.process.pid).open_files()]

    def ask():
        with ours.module.InferenceServerClient(getattr(traffic.server, traffic.protocol)) as client:
            client.infer("recorder", **ours.arguments(None, {"REPORT": ("all", SIZE, 0)}))

    with ThreadPoolExecutor() as threads, traffic.holding("recorder"):
        future = threads.submit(ask)
        wait_until(lambda: traffic.pending("recorder"))
        ours.client.unregister_system_shared_memory("all")
        assert ours.regions() == {} and is_open()
    future.result(PATIENCE)
    assert ours.get(0, 1, np.object_)[0].startswith(b'{"X": [1, 2, 3, 4]')
    wait_until(lambda: not is_open())


def test_the_documented_example_runs(_despina, capsys):
    page = (Path(__file__).parents[3] / "docs/serving/cache-and-shared-memory.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    exec(code.replace("127.0.0.1:8000", _despina.server.http).replace('"/io"', f'"/io-{os.getpid()}"'), {})
    assert capsys.readouterr().out == "7\n"


def test_it_is_off_without_its_flag(tmp_path):
    with serve("despina", tmp_path, {"numbers": MODELS["numbers"]}) as traffic:
        for traffic.protocol in ("http", "grpc"):
            with refused("start the server with --allow-client-shm=true"), tenancy(traffic):
                pass
