"""`despina ray` on two nodes. The tests share one server, and the last ones take it apart."""

import collections
import concurrent.futures
import contextlib
import json
import queue
import shutil
import signal
import socket
import threading
from pathlib import Path

import httpx
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from support import onnx_models
from support.cluster.ray_nodes import wait_until
from support.control import chain, write_adder
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import despina
from despina.testing import write_model

WITNESS = """
backend: "python"
max_batch_size: 1
input [{name: "x", data_type: TYPE_FP32, dims: [1]}]
output [{name: "y", data_type: TYPE_FP32, dims: [1]}, {name: "where", data_type: TYPE_STRING, dims: [1]}]
"""
PLACEMENT = (
    "cpus=0.1",
    "max_replicas=1",
    "pipeline,with=text,image,stream",
    # A node has 3 CPUs and 1,000 MB, so it holds only one replica of `counter`, and one of `busy`.
    "counter,cpus=2",
    "busy,memory_mb=600",
    "counter,min_replicas=2",
    "counter,max_replicas=2",
    "busy,max_replicas=2",
    "busy,target_requests=2",
    "busy,upscale_delay_secs=1",
    "resting,gpus=0.5",
    "resting,min_replicas=0",
    "resting,upscale_delay_secs=1",
    "resting,downscale_delay_secs=5",
)
FLAGS = [f"--placement={item}" for item in PLACEMENT]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_adder(folder, "add", 1, 10, config="version_policy {all {}}")
    write_model(folder, "pipeline", chain("add", "add"), {})
    write_model(folder, "text", None, onnx_models.onnx_file(onnx_models.identity("BYTES", [None, 2])))
    write_model(folder, "image", None, onnx_models.onnx_file(onnx_models.identity("FP32", [None, None])))
    for name, config in {
        "stream": "model_transaction_policy {decoupled: true}",
        "counter": "sequence_batching {max_sequence_idle_microseconds: 600000000, oldest {max_candidate_sequences: 9}}",
        "busy": "",
        "resting": "",
    }.items():
        write_model(folder, name, WITNESS + config, {"1/model.py": Path(__file__).parent / "models/witness.py"})
    return folder


@pytest.fixture(scope="module")
def server(nodes, repository):
    with nodes.serve(repository, *FLAGS, "--exit-timeout-secs=45", "--metrics-config=summary_latencies=true") as server:
        yield server
        print(server.log[-20_000:])


@pytest.fixture(scope="module")
def joined(nodes, repository, server):
    with nodes.serve(repository, *FLAGS, "--join") as joined:
        yield joined


class Triton:
    """tritonclient, over either protocol."""

    def __init__(self, server, wire):
        self.module = getattr(tritonclient, wire)
        patience = {"network_timeout": 300} if wire == "http" else {}
        self.client = self.module.InferenceServerClient(getattr(server, wire), **patience)
        self.plain = {"as_json": True} if wire == "grpc" else {}

    def inputs(self, x):
        x = x if isinstance(x, np.ndarray) else np.float32([[x]])
        return [self.module.InferInput("x", x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)]

    def infer(self, model, x=0, **options):
        return self.client.infer(model, self.inputs(x), **options)

    def step(self, sequence, x, **flags):
        result = self.infer("counter", x, sequence_id=sequence, **{f"sequence_{k}": v for k, v in flags.items()})
        return y(result), where(result)

    def close(self):
        self.client.close()


@pytest.fixture(params=["http", "grpc"])
def triton(server, request):
    with contextlib.closing(Triton(server, request.param)) as triton:
        yield triton


@pytest.fixture
def grpc(server):
    with contextlib.closing(Triton(server, "grpc")) as triton:
        yield triton


def y(result):
    return result.as_numpy("y").item()


def where(result):
    return json.loads(result.as_numpy("where").item())


def post(server, path, **body):
    return httpx.post(f"http://{server.http}/v2/{path}", json=body, timeout=300)


def series(server, name, model):
    page = httpx.get(f"http://{server.metrics}/metrics", timeout=300).text
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    return [sample for sample in samples if sample.name.startswith(name) and sample.labels.get("model") == model]


def replicas(server, model):
    return series(server, "despina_ray_replicas", model)[0].value


@contextlib.contextmanager
def load(server, model, clients, **parameters):
    """Yields the outcomes so far, over both protocols: where each request ran, or its error."""
    outcomes, stop = [], threading.Event()

    def send(wire):
        with contextlib.closing(Triton(server, wire)) as triton:
            while not stop.is_set():
                try:
                    outcomes.append(where(triton.infer(model, parameters=parameters)))
                except InferenceServerException as error:
                    outcomes.append(error)

    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        senders = [pool.submit(send, ("http", "grpc")[number % 2]) for number in range(clients)]
        try:
            yield outcomes
        finally:
            stop.set()
    for sender in senders:
        sender.result()


def nodes_of(outcomes):
    return [each["node"] for each in outcomes if isinstance(each, dict)]


def start_on_each_node(triton, first):
    """Open sequences whose totals are 1, by node."""
    held = {}
    for sequence in range(first, first + 80):
        if (node := triton.step(sequence, 1, start=True)[1]["node"]) in held:
            triton.step(sequence, 0, end=True)
        elif len(held := held | {node: sequence}) == 2:
            return held
    raise AssertionError(f"every sequence went to {held}")


def test_health_and_the_index(triton):
    client = triton.client
    assert client.is_server_live() and client.is_server_ready()
    asked = [("add", ""), ("add", "1"), ("add", "3"), ("resting", ""), ("nothing", "")]
    assert [client.is_model_ready(*each) for each in asked] == [True, True, False, True, False]
    index = client.get_model_repository_index(**triton.plain)
    rows = index["models"] if triton.plain else index
    assert {row["state"] for row in rows} == {"READY"}
    assert [row["name"] for row in rows] == [
        "add",
        "add",
        "busy",
        "counter",
        "image",
        "pipeline",
        "resting",
        "stream",
        "text",
    ]


def test_metadata_and_configs_are_those_of_one_server(server, repository):
    with despina.Server(repository, model_control_mode="explicit", load_model="pipeline") as alone:
        for model in ("add", "pipeline"):
            assert httpx.get(f"http://{server.http}/v2/models/{model}", timeout=300).json() == alone.metadata(model)
            assert httpx.get(f"http://{server.http}/v2/models/{model}/config", timeout=300).json() == alone.config(
                model
            )


def test_inference(triton):
    assert triton.client.get_model_metadata("add", **triton.plain)["versions"] == ["1", "2"]
    assert [y(triton.infer("add", 5, model_version=version)) for version in ("", "1")] == [15, 6]
    assert y(triton.infer("pipeline", 5)) == 25
    answer = triton.infer("add", request_id="seven").get_response(**triton.plain)
    assert (answer["id"], answer["model_name"], answer["model_version"]) == ("seven", "add", "2")
    text = np.array([["naïve".encode(), b""], [b"a", b"b" * 70_000]], object)
    image = np.random.default_rng(0).random((2, 500_000), np.float32)
    for model, x in (("text", text), ("image", image)):
        np.testing.assert_array_equal(triton.infer(model, x).as_numpy("y"), x)
    best = [triton.module.InferRequestedOutput("y", class_count=1)]
    assert triton.infer("image", np.float32([[1, 3, 2]]), outputs=best).as_numpy("y").item() == b"3.000000:1"


@pytest.mark.parametrize(
    ("model", "x", "statuses", "message"),
    [
        ("pipelin", 0, ("404", "NOT_FOUND"), "'pipelin' is not found; did you mean 'pipeline'?"),
        ("add", np.float32([[1, 2]]), ("400", "INVALID_ARGUMENT"), "[1,2]"),
        ("stream", 1, ("501", "UNIMPLEMENTED"), "decoupled transaction policy"),
    ],
)
def test_an_error_keeps_its_status_and_words(triton, model, x, statuses, message):
    with pytest.raises(InferenceServerException) as caught:
        triton.infer(model, x)
    assert caught.value.status().removeprefix("StatusCode.") in statuses
    assert message in caught.value.message()


def test_what_a_cluster_cannot_do_is_refused(triton):
    with pytest.raises(InferenceServerException, match="fixed at its start"):
        triton.client.unload_model("add")
    with pytest.raises(InferenceServerException, match="may run on another node"):
        triton.client.register_system_shared_memory("region", "/region", 4)
    assert not triton.client.get_system_shared_memory_status(**triton.plain)
    with pytest.raises(InferenceServerException, match="set by --trace-config alone"):
        triton.client.get_trace_settings()


def test_generate(server):
    assert post(server, "models/pipeline/generate", x=1).json()["y"] == 21
    events = post(server, "models/stream/generate_stream", x=300).text.split("\n\n")[:-1]
    assert [json.loads(event.removeprefix("data: "))["y"] for event in events] == list(range(300))


def test_a_grpc_stream_carries_streams_plain_requests_and_a_sequence_in_order(grpc):
    answers = queue.Queue()
    grpc.client.start_stream(lambda result, error: answers.put(error or result))
    send = grpc.client.async_stream_infer
    send("stream", grpc.inputs(5))
    for number in range(40):
        send("counter", grpc.inputs(number), sequence_id=7, sequence_start=number == 0, sequence_end=number == 39)
    send("add", grpc.inputs(1))
    found = collections.defaultdict(list)
    for _ in range(46):
        result = answers.get(timeout=240)
        found[result.get_response().model_name].append(y(result))
    grpc.client.stop_stream()
    assert found == {"stream": [0, 1, 2, 3, 4], "counter": np.arange(40).cumsum().tolist(), "add": [11]}


def test_a_client_that_does_not_read_holds_the_model_back_and_leaving_cancels_it(server, tmp_path):
    (progress := tmp_path / "progress").touch()
    body = json.dumps({"x": 20_000, "padding": 50_000, "progress": str(progress)}).encode()
    head = b"POST /v2/models/stream/generate_stream HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    sizes = collections.deque([0], maxlen=10)

    def stalled(beyond):
        sizes.append(progress.stat().st_size)
        return len(sizes) == 10 and sizes[0] == sizes[-1] > beyond

    host, port = server.http.split(":")
    with socket.create_connection((host, port), timeout=240) as connection:
        connection.sendall(head % len(body) + body)
        wait_until(lambda: stalled(0))
        held_at = sizes[-1]
        assert held_at < 10_000
        while progress.stat().st_size <= held_at:
            assert connection.recv(1 << 20)
    wait_until(progress.with_suffix(".cancelled").exists)


def test_a_cancelled_request_is_cancelled_in_its_replica(grpc, tmp_path):
    gate = tmp_path / "gate"
    call = grpc.client.async_infer("busy", grpc.inputs(0), lambda result, error: None, parameters={"gate": str(gate)})
    wait_until(lambda: list(tmp_path.iterdir()))
    call.cancel()
    wait_until(gate.with_suffix(".cancelled").exists)


def test_a_model_may_call_one_that_was_not_placed_with_it(grpc):
    assert y(grpc.infer("busy", 1, parameters={"call": "pipeline"})) == 21


def test_sequences_stay_on_their_replicas(triton):
    held = start_on_each_node(triton, 100)
    for total in range(2, 12):
        for node, sequence in held.items():
            found, place = triton.step(sequence, 1, end=total == 11)
            assert (found, place["node"]) == (total, node)
    with pytest.raises(InferenceServerException, match=r"must specify the START flag .*; it has ended or timed out"):
        triton.step(held["head"], 1)


def test_statistics_and_metrics_cover_every_replica(server, grpc):
    def successes():
        (row,) = grpc.client.get_inference_statistics("counter").model_stats
        return row.inference_stats.success.count

    held, before = start_on_each_node(grpc, 200), successes()
    for sequence in held.values():
        grpc.step(sequence, 0, end=True)
    assert successes() == before + 2
    samples = series(server, "nv_inference_request_success", "counter")
    assert len({sample.labels["replica"] for sample in samples}) == 2
    assert sum(sample.value for sample in samples) == before + 2
    summaries = series(server, "nv_inference_request_summary_us_count", "counter")
    assert sum(sample.value for sample in summaries) == before + 2


def test_a_model_gets_its_own_resources_and_may_rest_at_no_replicas(server, grpc):
    place = where(grpc.infer("busy"))
    assert (place["cores"], place["gpus"]) == (1, "")
    wait_until(lambda: replicas(server, "resting") == 0)
    assert grpc.client.is_server_ready() and grpc.client.is_model_ready("resting")
    place = where(grpc.infer("resting"))
    assert (place["node"], place["gpus"]) == ("worker", "0")


def test_a_second_command_must_join(nodes, repository, server, joined):
    with pytest.raises(RuntimeError, match="another `despina ray` serves 'despina' on this cluster; add --join"):
        nodes.serve(repository, *FLAGS).__enter__()
    assert post(joined, "models/pipeline/generate", x=2).json()["y"] == 22
    assert series(joined, "nv_inference_request_success", "pipeline") == []


def test_a_model_that_fails_to_load_stops_the_command_with_its_cause(nodes, tmp_path):
    write_model(tmp_path, "broken", WITNESS, {"1/model.py": "import no_such_module"})
    with pytest.raises(RuntimeError, match=r"status 1(.|\n)*despina ray: failed to load 'broken'.*no_such_module"):
        nodes.serve(tmp_path, "--ray-name=other", "--placement=cpus=0.1").__enter__()


def test_the_models_of_a_killed_command_are_replaced_when_it_runs_again(nodes, tmp_path):
    flags = ("--ray-name=again", "--placement=cpus=0.1")
    write_adder(tmp_path, "add", 1)
    broken = write_model(tmp_path, "broken", None, {"1/model.onnx": "no model"})
    with nodes.serve(tmp_path, *flags, "--exit-on-error=false") as first:
        assert post(first, "models/add/generate", x=1).json()["y"] == 2
        assert "failed to load 'broken'" in post(first, "models/broken/generate", x=1).json()["error"]
        assert httpx.get(f"http://{first.http}/v2/health/ready", timeout=300).status_code == 400
        first.stop(signal.SIGKILL)
    shutil.rmtree(broken)
    write_adder(tmp_path, "add", 1, 5)
    write_adder(tmp_path, "stateful", 1, config="max_batch_size: 1 sequence_batching {}")
    disabled = [f"--disable-plugin={name}" for name in ("on_demand", "sequences", "tracing")]
    with nodes.serve(tmp_path, *flags, *disabled, "--exit-on-error=false") as second:
        assert post(second, "models/add/generate", x=1).json()["y"] == 6
        assert "disabled plugins: " in post(second, "models/stateful/generate", x=1).json()["error"]
        assert post(second, "trace/setting").status_code == 404


def test_load_adds_a_replica_to_that_model_alone(server):
    assert replicas(server, "busy") == 1
    with load(server, "busy", 8, sleep_ms=50) as outcomes:
        wait_until(lambda: set(nodes_of(outcomes)) == {"head", "worker"})
    assert [each for each in outcomes if not isinstance(each, dict)] == []
    wait_until(lambda: replicas(server, "busy") == 2)
    assert replicas(server, "pipeline") == 1


def test_it_keeps_serving_when_a_worker_node_is_killed(nodes, server, grpc, tmp_path):
    held = start_on_each_node(grpc, 300)
    stuck = queue.Queue()
    options = {"sequence_id": held["worker"], "parameters": {"gate": str(tmp_path / "gate")}}
    grpc.client.async_infer("counter", grpc.inputs(1), lambda result, error: stuck.put(error), **options)
    wait_until((tmp_path / "gate.worker").exists)
    with load(server, "busy", 4, sleep_ms=20) as outcomes:
        wait_until(lambda: "worker" in nodes_of(outcomes))
        nodes.kill("worker")
        assert "a replica of model 'counter' was lost" in stuck.get(timeout=240).message()
        wait_until(lambda: replicas(server, "busy") == 1)
        mark = len(outcomes)
        wait_until(lambda: nodes_of(outcomes[mark:]).count("head") > 50)
    # Each client may lose the request that it had on that node, and one that was on its way there.
    failures = [each for each in outcomes if not isinstance(each, dict)]
    assert len(failures) <= 8
    assert all("was lost before it answered" in each.message() for each in failures)

    assert grpc.step(held["head"], 1, end=True)[0] == 2
    with pytest.raises(InferenceServerException, match=r"must specify the START flag .*; it was lost with its replica"):
        grpc.step(held["worker"], 1)
    wait_until(grpc.client.is_server_ready)
    assert y(grpc.infer("pipeline", 5)) == 25


def test_sigterm_lets_sequences_end_and_removes_the_models(server, joined, grpc):
    other = Triton(joined, "grpc")
    wait_until(lambda: other.client.is_model_ready("counter"))
    other.step(402, 1, start=True)
    grpc.step(400, 1, start=True)
    server.process.terminate()
    wait_until(lambda: not grpc.client.is_server_ready())
    with pytest.raises(InferenceServerException, match="starts no new sequence"):
        grpc.step(401, 1, start=True)
    assert grpc.step(400, 2, end=True)[0] == 3
    assert server.process.wait(120) == 0

    # Serve is taking this sequence's replica away, as it does when it scales down.
    wait_until(lambda: not other.client.is_model_ready("counter"))
    with pytest.raises(InferenceServerException, match="model 'counter' has no replica"):
        other.step(403, 1, start=True)
    total, place = other.step(402, 4, end=True)
    assert total == 5
    other.close()
    wait_until(lambda: not Path(f"/proc/{place['pid']}").exists())
