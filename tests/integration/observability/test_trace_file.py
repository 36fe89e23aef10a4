"""The trace file and the trace settings of a real server, compared with real Triton's."""

import collections
import json

import pytest
import tritonclient.grpc
from support.onnx_models import identity, onnx_file
from support.triton import TritonProcess, wait_until
from support.watched import get, infer, infer_grpc, post, scrape, stream, value, write_echo, write_family, write_stream

from despina.testing import ServerProcess, write_model

ORDER = [
    *("HTTP_RECV_START", "HTTP_RECV_END", "REQUEST_START", "QUEUE_START"),
    *("COMPUTE_START", "COMPUTE_INPUT_END", "COMPUTE_OUTPUT_START", "COMPUTE_END"),
    *("INFER_RESPONSE_COMPLETE", "HTTP_SEND_START", "HTTP_SEND_END"),
]


def read(file):
    """Join each trace's records, as NVIDIA's trace_summary.py does."""
    traces = collections.defaultdict(lambda: {"timestamps": [], "tensors": []})
    for record in json.loads(file.read_text()):
        trace = traces[record["id"]]
        trace["timestamps"] += [(stamp["name"], stamp["ns"]) for stamp in record.pop("timestamps", ())]
        if "tensor" in record:
            trace["tensors"].append((record.pop("activity"), record.pop("tensor")))
        trace.update(record)
    return [trace for _, trace in sorted(traces.items())]


def change(server, model="", **settings):
    response = post(server, f"/v2{model and '/models/' + model}/trace/setting", settings)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    repository = write_stream(write_family(tmp_path_factory.mktemp("models")))
    for datatype in ("BYTES", "BOOL", "INT64", "FP32"):
        write_model(repository, datatype, None, onnx_file(identity(datatype, [2])))
    file = tmp_path_factory.mktemp("traces") / "trace.json"
    with ServerProcess(repository, f"--trace-config=triton,file={file}", "--trace-config=rate=1") as server:
        server.file = file
        yield server


@pytest.fixture
def server(shared):
    yield shared
    for model in ("", "echo", "pipeline"):
        change(shared, model, trace_level=None, trace_rate=None, trace_count=None, log_frequency=None)


def collect(server):
    """The traces since the last call. A count that runs out closes the file, after all that came before."""
    folder = server.file.parent
    change(server, "FP32", trace_level=["TIMESTAMPS"], trace_rate="1", trace_count="1")
    tensor = {"name": "x", "datatype": "FP32", "shape": [2], "data": [0, 0]}
    post(server, "/v2/models/FP32/infer", {"id": "last", "inputs": [tensor]}).raise_for_status()
    wait_until(lambda: any('"last"' in file.read_text() for file in folder.glob("trace.json.*")))
    files = list(folder.glob("trace.json.*"))
    traces = sorted((trace for file in files for trace in read(file)), key=lambda trace: trace["id"])
    for file in files:
        file.unlink()
    return traces[:-1]


def test_traces_hold_what_tritons_do(tmp_path):
    repository = write_family(tmp_path / "models")

    def traces(kind):
        file = tmp_path / f"{kind.__name__}.json"
        # Triton writes when a count runs out, and at exit only if that goes smoothly.
        options = (f"triton,file={file}", "rate=1", "count=3", "level=TIMESTAMPS", "level=TENSORS")
        written = file.with_suffix(".json.0")
        with kind(repository, *(f"--trace-config={option}" for option in options)) as server:
            settings = get(server, "/v2/trace/setting").json() | {"trace_file": ""}
            infer(server, "echo", id="first")
            infer(server, "caller")
            infer_grpc(server, "pipeline", request_id="third")
            wait_until(lambda: written.exists() and written.read_text().endswith("]"))
        found = read(written)
        for trace in found:
            trace["timestamps"] = {name for name, _ in trace["timestamps"]}
        return settings, found

    settings, expected = traces(TritonProcess)
    assert [(trace["model_name"], trace.get("parent_id")) for trace in expected] == [
        *(("echo", None), ("caller", None), ("pipeline", 2), ("echo", 3), ("pipeline", None), ("echo", 5))
    ]
    assert traces(ServerProcess) == (settings, expected)


def test_files_are_cut_where_triton_cuts_them(tmp_path):
    repository = write_echo(tmp_path / "models")

    def files(kind):
        (folder := tmp_path / kind.__name__).mkdir()
        flags = ("--trace-level=TIMESTAMPS", "--trace-rate=2", "--trace-log-frequency=2", f"--trace-file={folder}/t")
        with kind(repository, *flags) as server:
            for number in range(1, 11):
                infer(server, "echo", id=str(number))
                if number % 4 == 0:
                    wait_until((folder / f"t.{number // 4 - 1}").exists)
        return {file.name: [trace["request_id"] for trace in read(file)] for file in folder.iterdir()}

    expected = {"t.0": ["2", "4"], "t.1": ["6", "8"], "t.2": ["10"]}
    assert files(ServerProcess) == expected
    # A busy machine can make Triton exit without its last file.
    assert {"t.2": ["10"]} | files(TritonProcess) == expected


def test_nothing_is_traced_until_it_is_turned_on_and_after_it_is_turned_off(server):
    infer(server, "echo", id="before")
    change(server, trace_level=["TIMESTAMPS"])
    infer(server, "echo", id="during", sleep_ms=50)
    # The file can be read while the server runs.
    wait_until(lambda: server.file.exists() and server.file.read_text().endswith("}]}]"))
    assert [trace["request_id"] for trace in read(server.file)] == ["during"]
    change(server, trace_level=["OFF"])
    infer(server, "echo", id="after")
    (trace,) = collect(server)
    moments = dict(trace["timestamps"])
    assert [moments[name] for name in ORDER] == sorted(moments[name] for name in ORDER)
    assert moments["COMPUTE_OUTPUT_START"] - moments["COMPUTE_INPUT_END"] >= 50_000_000
    assert trace["tensors"] == []


def test_a_model_inherits_until_it_overrides(server):
    assert change(server, "pipeline", trace_level=["TIMESTAMPS"])["trace_rate"] == "1"
    change(server, trace_rate="2")
    settings = get(server, "/v2/models/pipeline/trace/setting").json()
    assert (settings["trace_level"], settings["trace_rate"]) == (["TIMESTAMPS"], "2")
    assert get(server, "/v2/trace/setting").json()["trace_level"] == ["OFF"]
    for _ in range(4):
        for model in ("pipeline", "echo", "caller"):
            infer(server, model)
    # Its step is traced with it, and a call from a model that is not traced is not sampled.
    assert [trace["model_name"] for trace in collect(server)] == ["pipeline", "echo"] * 2
    assert change(server, "pipeline", trace_level=None)["trace_level"] == ["OFF"]


def test_a_count_runs_down(server):
    change(server, trace_level=["TIMESTAMPS"], trace_count="3")
    infer(server, "pipeline")
    assert get(server, "/v2/models/echo/trace/setting").json()["trace_count"] == "2"
    for _ in range(4):
        infer(server, "echo")
    assert get(server, "/v2/trace/setting").json()["trace_count"] == "0"
    assert [trace["model_name"] for trace in collect(server)] == ["pipeline", "echo", "echo", "echo"]


def test_a_stream_has_every_response_and_its_batch(server):
    change(server, trace_level=["TIMESTAMPS", "TENSORS"])
    stream(server, 3)
    wait_until(server.file.exists)
    (trace,) = collect(server)
    names = collections.Counter(name for name, _ in trace["timestamps"])
    assert (names["GRPC_SEND_END"], names["REQUEST_END"], names["COMPUTE_END"]) == (4, 1, 1)
    assert [activity for activity, _ in trace["tensors"]] == ["TENSOR_QUEUE_INPUT", *["TENSOR_BACKEND_OUTPUT"] * 3]


def test_a_request_whose_worker_dies_is_traced(server):
    change(server, trace_level=["TIMESTAMPS"])
    infer(server, "echo", exit=True, status=500)
    (trace,) = collect(server)
    assert {"REQUEST_END", "HTTP_SEND_END"} <= dict(trace["timestamps"]).keys()


@pytest.mark.parametrize(
    ("datatype", "data", "text"),
    [
        ("BYTES", ['a,"b"', "é\n"], r'"a,\"b\"","é\n"'),
        ("BOOL", [True, False], "1,0"),
        ("INT64", [2**62 + 1, -10], None),
    ],
)
def test_tensors_are_written_exactly(server, datatype, data, text):
    change(server, trace_level=["TENSORS"])
    tensor = {"name": "x", "datatype": datatype, "shape": [2], "data": data}
    post(server, f"/v2/models/{datatype}/infer", {"inputs": [tensor]}).raise_for_status()
    (trace,) = collect(server)
    assert [tensor["data"] for _, tensor in trace["tensors"]] == [text or f"{data[0]},{data[1]}"] * 2
    assert trace["timestamps"] == []


def test_grpc_reads_and_changes_the_same_settings(server):
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        changed = client.update_trace_settings("echo", {"trace_level": ["TENSORS", "TIMESTAMPS"], "trace_rate": "7"})
        assert changed == client.get_trace_settings("echo")
        assert list(changed.settings["trace_level"].value) == ["TIMESTAMPS", "TENSORS"]
        assert get(server, "/v2/models/echo/trace/setting").json()["trace_rate"] == "7"
        assert list(client.update_trace_settings("echo", {"trace_rate": None}).settings["trace_rate"].value) == ["1"]


@pytest.mark.parametrize(
    ("bad", "status", "message"),
    [
        ({"trace_file": "elsewhere.json"}, 501, "trace file location can not be updated through network protocol"),
        ({"trace_mode": "opentelemetry"}, 501, "trace_mode can not be updated"),
        ({"trace_rate": "x"}, 400, "Unable to parse 'trace_rate'"),
        ({"trace_rate": "9" * 5000}, 400, "Unable to parse 'trace_rate'"),
        ({"trace_rate": "0"}, 400, "sample rate must be non-zero"),
        ({"trace_count": "-2"}, 400, "a whole number from -1"),
        ({"trace_level": ["OFF", "TIMESTAMPS"]}, 400, "Expect only one trace level 'OFF' is specified"),
        ({"trace_level": [{}]}, 400, "it takes OFF, TIMESTAMPS or TENSORS"),
        ({"trace_rat": "1"}, 400, "did you mean 'trace_rate'?"),
    ],
)
def test_a_bad_change_changes_nothing(server, bad, status, message):
    before = get(server, "/v2/trace/setting").json()
    response = post(server, "/v2/trace/setting", {"log_frequency": "5", **bad})
    assert response.status_code == status and message in response.json()["error"]
    assert change(server, **before) == before == get(server, "/v2/trace/setting").json()


def test_settings_need_a_model_and_tracing_needs_a_file(tmp_path):
    with ServerProcess(write_echo(tmp_path)) as server:
        unknown = get(server, "/v2/models/nobody/trace/setting")
        assert (unknown.status_code, unknown.json()) == (400, {"error": "Request for unknown model : 'nobody'"})
        refused = post(server, "/v2/trace/setting", {"trace_level": ["TIMESTAMPS"]})
        assert refused.status_code == 400 and "trace file name is not given" in refused.text


def test_a_file_that_cannot_be_written_costs_no_request(tmp_path):
    (folder := tmp_path / "traces").mkdir()
    flags = (f"--trace-file={folder}/t.json", "--trace-level=TIMESTAMPS", "--trace-rate=1")
    with ServerProcess(write_echo(tmp_path / "models"), *flags) as server:
        folder.rmdir()
        infer(server, "echo", id="lost")
        server.wait_for_log("cannot be written: No such file or directory")
        folder.mkdir()
        infer(server, "echo", id="kept")
    assert [trace["request_id"] for trace in read(folder / "t.json")] == ["kept"]


def test_a_model_that_loads_later_in_a_namespace_is_traced_and_labelled(tmp_path):
    file = tmp_path / "t.json"
    flags = ("--model-control-mode=explicit", "--model-namespacing=true", f"--trace-file={file}", "--trace-rate=1")
    with ServerProcess(write_echo(tmp_path / "models"), *flags, "--load-model=echo") as server:
        change(server, "echo", trace_level=["TIMESTAMPS"])
        post(server, "/v2/repository/models/echo/unload").raise_for_status()
        post(server, "/v2/repository/models/echo/load").raise_for_status()
        infer(server, "echo")
        assert value(scrape(server), "nv_inference_count", model="echo", namespace=str(tmp_path / "models")) == 1
    assert [trace["model_name"] for trace in read(file)] == ["echo"]
