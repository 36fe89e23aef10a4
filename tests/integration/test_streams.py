"""Decoupled models, back-pressure and cancellation, over both protocols and in both kinds of hosting."""

import contextlib
import http.client
import json
import queue
import re
import signal

import grpc as grpcio
import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpc
from support.python_models import (
    DECOUPLED,
    PATIENCE,
    floats,
    grpc_floats,
    infer,
    later,
    lines,
    metric,
    open_request,
    outputs,
    pending,
    post,
    settled,
    statistics,
    write_ensemble,
    write_puppet,
)
from support.triton import wait_until
from tritonclient.grpc import service_pb2, service_pb2_grpc

from despina.testing import ServerProcess

COUNT = "[send([n]) for n in range(int(x[0]))]; finish()"
RELAY = """
for response in ask('source', x).exec(decoupled=True):
    [send(tensor.as_numpy()) for tensor in response.output_tensors()]
finish()
"""


@pytest.fixture(scope="module", params=["process", "thread"])
def server(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("a", "b"):
        write_puppet(root, name)
    for name in ("source", "relay"):
        write_puppet(root, name, DECOUPLED)
    write_ensemble(root, "chain", "b X=X : Y=t", "a X=t : Y=Y")
    write_ensemble(root, "streamed", "source X=X : Y=t", "a X=t : Y=Y")
    write_ensemble(root, "nested", "streamed X=X : Y=Y")
    # A stream may leave a sixteenth of these bytes unread before its model waits.
    with ServerProcess(root, f"--hosting={request.param}", f"--max-pending-bytes={32 << 20}") as server:
        yield server


def events(reply):
    return [json.loads(line.removeprefix("data: ")) for line in reply.text.splitlines() if line]


@contextlib.contextmanager
def grpc_reader(server, model, parameters):
    """Yields the first value of each response, reading only when asked."""
    request = service_pb2.ModelInferRequest(
        model_name=model,
        inputs=[{"name": "X", "datatype": "FP32", "shape": [1]}],
        raw_input_contents=[np.float32([1]).tobytes()],
        parameters={key: {"string_param": value} for key, value in parameters.items()},
    )
    # Left to itself, the client's window grows with the speed of the link.
    with grpcio.insecure_channel(server.grpc, [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]), timeout=PATIENCE)
        yield (np.frombuffer(each.infer_response.raw_output_contents[0], np.float32)[0] for each in call)
        call.cancel()


@contextlib.contextmanager
def http_reader(server, model, parameters):
    def read():
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            for line in response:
                if line.strip():
                    yield float(re.search(rb'"Y":\[([^,]+)', line)[1])

    request = open_request(server, f"models/{model}/generate_stream", X=1, parameters=parameters)
    with request as connection, contextlib.closing(read()) as reader:
        yield reader


def test_generate_stream_sends_an_event_for_each_response(server):
    reply = post(server, "models/source/generate_stream", X=3, id="i", source=COUNT)
    assert reply.headers["content-type"] == "text/event-stream; charset=utf-8"
    assert events(reply) == [{"model_name": "source", "model_version": "1", "id": "i", "Y": n} for n in range(3)]


def test_an_error_in_mid_stream_is_the_last_event(server):
    reply = post(server, "models/source/generate_stream", X=1, source="send([5]); 1 / 0")
    first, last = events(reply)
    assert (reply.status_code, first["Y"]) == (200, 5)
    assert "ZeroDivisionError" in last["error"]


@pytest.mark.parametrize(("count", "status"), [(0, 400), (1, 200), (2, 400)])
def test_generate_needs_exactly_one_response(server, count, status):
    assert post(server, "models/source/generate", X=count, source=COUNT).is_success == (status == 200)


def test_a_list_among_the_parameters_of_generate_reaches_the_model_and_its_calls(server):
    parameters = {"stop": ["\n", "é"], "a": "response = ask('b').exec()", "b": "told = parameters['stop']"}
    assert json.loads(post(server, "models/a/generate", X=1, parameters=parameters).json()["Y"]) == ["\n", "é"]


@pytest.mark.parametrize(("opted_in", "expected"), [(True, [[0], [1], None, [9]]), (False, [[0], [1], [9]])])
def test_the_bare_final_flag_goes_only_to_clients_that_ask(server, opted_in, expected):
    arrived = queue.Queue()
    with grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: arrived.put(result.as_numpy("Y")))
        for code, opted in ((COUNT, opted_in), ("send([9]); finish()", False)):
            options = {"parameters": {"source": code}, "enable_empty_final_response": opted}
            client.async_stream_infer("source", grpc_floats([2]), **options)
        client.stop_stream()
    assert [y if y is None else y.tolist() for y in arrived.queue] == expected


def test_an_error_response_counts_as_a_failure(server):
    def counts():
        figures = statistics(server, "b")["inference_stats"]
        return np.array([figures["success"]["count"], figures["fail"]["count"]])

    before, exported = counts(), metric(server, "nv_inference_request_failure", "b")
    assert infer(server, "b", b="response = pb.InferenceResponse(error=pb.TritonError('no'))").status_code == 500
    assert (counts() - before).tolist() == [0, 1]
    assert metric(server, "nv_inference_request_failure", "b") == exported + 1


def test_a_request_that_the_model_drops_fails_instead_of_hanging(server):
    assert "dropped a request without completing it" in post(server, "models/source/generate", X=1).json()["error"]


@pytest.mark.parametrize("reader", [grpc_reader, http_reader])
@pytest.mark.parametrize("model", ["source", "nested", "relay"])
def test_a_slow_reader_slows_the_producer_and_loses_nothing(server, tmp_path, reader, model):
    total, sent = 1000, tmp_path / "sent"
    code = f"for n in range({total}): send(np.full(8192, n + 0.5)); note('{sent}')\nfinish()"
    with reader(server, model, {"source": code, "relay": RELAY}) as values:
        assert settled(lambda: len(lines(sent))) < total * 0.7
        assert list(values) == [n + 0.5 for n in range(total)]


@pytest.mark.parametrize("reader", [grpc_reader, http_reader])
@pytest.mark.parametrize("model", ["source", "nested", "relay"])
def test_a_reader_that_leaves_frees_a_waiting_producer(server, tmp_path, reader, model):
    sent = tmp_path / "sent"
    code = (
        f"while not request.is_cancelled(): send(np.ones(100_000)); note('{sent}')\nfinish(); note('{tmp_path}/ended')"
    )
    with reader(server, model, {"source": code, "relay": RELAY}):
        settled(lambda: len(lines(sent)), 0.5)
    wait_until((tmp_path / "ended").exists)
    assert post(server, "models/source/generate", X=1, source=COUNT).json()["Y"] == 0


@contextlib.contextmanager
def abandoned(server, protocol, model, parameters):
    if protocol == "http":
        with open_request(server, f"models/{model}/infer", inputs=[floats(1)], parameters=parameters):
            yield
    else:
        with grpc.InferenceServerClient(server.grpc) as client:
            call = client.async_infer(model, grpc_floats([1]), lambda result, error: None, parameters=parameters)
            yield
            call.cancel()


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize(
    ("model", "code"),
    [
        ("b", ""),
        ("chain", ""),
        ("a", "response = ask('b').exec()"),
        ("a", "response = asyncio.run(ask('b').async_exec())"),
        ("a", "t = threading.Thread(target=ask('b').exec); t.start(); t.join()"),
    ],
)
def test_a_client_that_leaves_cancels_its_running_work(server, tmp_path, protocol, model, code):
    inner = f"note('{tmp_path}/began'); until(request.is_cancelled); note('{tmp_path}/cancelled')"
    with abandoned(server, protocol, model, {"b": inner, "a": code or f"note('{tmp_path}/went_on')"}):
        wait_until((tmp_path / "began").exists)
    wait_until((tmp_path / "cancelled").exists)
    assert outputs(infer(server, "chain")) == {"Y": [1]}
    assert not (tmp_path / "went_on").exists()


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("model", ["b", "chain", "a"])
def test_a_client_that_leaves_has_its_queued_work_dropped(server, tmp_path, protocol, model):
    outputs(infer(server, "b", b="time.sleep(0.01)"))
    held = later(infer, server, "b", b=f"note('{tmp_path}/held'); until(lambda: os.path.exists('{tmp_path}/go'))")
    wait_until((tmp_path / "held").exists)
    with abandoned(server, protocol, model, {"b": f"note('{tmp_path}/ran')", "a": "ask('b').exec()"}):
        wait_until(lambda: pending(server, "b") == 1)
    wait_until(lambda: pending(server, "b") == 0)
    (tmp_path / "go").touch()
    outputs(held.result())
    assert outputs(infer(server, "chain")) == {"Y": [1]}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("hosting", ["process", "thread"])
def test_ensembles_and_calls_finish_after_sigterm(tmp_path, hosting):
    for name in ("a", "b"):
        write_puppet(tmp_path / "models", name)
    write_ensemble(tmp_path / "models", "chain", "a X=X : Y=t", "b X=t : Y=Y")
    first = f"note('{tmp_path}/held'); until(lambda: os.path.exists('{tmp_path}/go')); response = ask('b', x).exec()"
    with ServerProcess(tmp_path / "models", f"--hosting={hosting}") as server:
        reply = later(infer, server, "chain", a=first, b="y = x + 1")
        wait_until((tmp_path / "held").exists)
        # As systemd does.
        for process in (*psutil.Process(server.process.pid).children(), server.process):
            process.send_signal(signal.SIGTERM)
        server.wait_for_log("stopping on SIGTERM")
        (tmp_path / "go").touch()
        assert outputs(reply.result()) == {"Y": [3]}
        assert server.process.wait(PATIENCE) == 0
