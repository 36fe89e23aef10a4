"""OpenTelemetry spans from a real server, as a collector receives them."""

import json
import socket
import time
import uuid

import pytest
from support.otlp import Collector
from support.triton import wait_until
from support.watched import get, infer, infer_grpc, post, stream, write_echo, write_family, write_stream

from despina.testing import ServerProcess

CALLER = "b7ad6b7169203331"


def flags(url, *more):
    options = ("mode=opentelemetry", f"opentelemetry,url={url}", "level=TIMESTAMPS", *more)
    return [f"--trace-config={option}" for option in options]


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module", params=[1, 2], ids=["one process", "two frontends"])
def server(request, tmp_path_factory, collector):
    repository = write_stream(write_family(tmp_path_factory.mktemp("models")))
    options = ("rate=0", "opentelemetry,bsp_schedule_delay=20", "opentelemetry,resource=zone=a=b")
    with ServerProcess(repository, f"--frontends={request.param}", *flags(collector.url, *options)) as server:
        yield server


def new_trace(sampled="01"):
    trace_id = uuid.uuid4().hex
    return trace_id, {"traceparent": f"00-{trace_id}-{CALLER}-{sampled}"}


def finished(collector, trace_id):
    """A trace's spans by their path from the caller's span. The outermost is sent last."""
    wait_until(lambda: any(span.parent_id == CALLER for span in collector.trace(trace_id)))
    by_id = {span.id: span for span in collector.trace(trace_id)}

    def path(span):
        return span.name if span.parent_id == CALLER else f"{path(by_id[span.parent_id])}/{span.name}"

    return {path(span): span for span in by_id.values()}


def sampled_by(server, collector, action):
    """The ids of the requests that `action` got traced."""
    start = len(collector.spans)
    action()
    trace_id, headers = new_trace()
    infer(server, "echo", headers=headers)
    finished(collector, trace_id)
    return {span.attributes.get("triton.request_id") for span in collector.spans[start:]} - {None}


@pytest.mark.parametrize(("call", "received"), [(infer, "HTTP_RECV_START"), (infer_grpc, "GRPC_WAITREAD_START")])
def test_the_callers_trace_runs_through_a_models_call_and_an_ensemble(server, collector, call, received):
    trace_id, headers = new_trace()
    before = time.time_ns()
    call(server, "caller", headers=headers)
    spans = finished(collector, trace_id)
    assert sorted(spans) == [
        "InferRequest",
        "InferRequest/caller",
        "InferRequest/caller/compute",
        "InferRequest/caller/pipeline",
        "InferRequest/caller/pipeline/echo",
        "InferRequest/caller/pipeline/echo/compute",
    ]
    root = spans["InferRequest"]
    assert before <= root.start == root.events[received] < root.end <= time.time_ns()
    for path, span in spans.items():
        parent = spans.get(path.rpartition("/")[0], root)
        assert parent.start <= span.start <= span.end <= parent.end, path
        assert span.error is None
    assert (root.resource["service.name"], root.resource["zone"]) == ("triton-inference-server", "a=b")


def test_spans_have_tritons_events_and_attributes(server, collector):
    trace_id, headers = new_trace()
    infer(server, "pipeline", [[1, 2]] * 3, id="wanted", headers=headers)
    spans = finished(collector, trace_id)
    pipeline, echo, compute = (spans[f"InferRequest/pipeline{path}"] for path in ("", "/echo", "/echo/compute"))
    assert echo.attributes == {
        "triton.model_name": "echo",
        "triton.model_version": 1,
        "triton.request_id": "wanted",
        "triton.trace_id": pipeline.attributes["triton.trace_id"] + 1,
        "triton.trace_parent_id": pipeline.attributes["triton.trace_id"],
    }
    assert list(echo.events) == ["REQUEST_START", "QUEUE_START", "REQUEST_END"]
    assert list(compute.events) == ["COMPUTE_START", "COMPUTE_INPUT_END", "COMPUTE_OUTPUT_START", "COMPUTE_END"]
    assert compute.attributes == {"despina.batch_size": 3}


def test_a_model_can_put_its_own_spans_under_the_servers(server, collector, tmp_path):
    trace_id, headers = new_trace()
    infer(server, "echo", headers=headers, tell=str(tmp_path / "traced"))
    infer(server, "echo", headers=new_trace("00")[1], tell=str(tmp_path / "plain"))
    traced, plain = (json.loads((tmp_path / name).read_text())["context"] for name in ("traced", "plain"))
    span = finished(collector, trace_id)["InferRequest/echo"]
    assert (json.loads(traced)["traceparent"], plain) == (f"00-{trace_id}-{span.id}-01", None)


def test_a_failure_marks_each_span_that_it_passes(server, collector):
    trace_id, headers = new_trace()
    infer(server, "pipeline", headers=headers, fail="out of tea", status=500)
    spans = finished(collector, trace_id)
    for path in ("InferRequest", "InferRequest/pipeline", "InferRequest/pipeline/echo"):
        assert "out of tea" in spans[path].error


def test_a_long_stream_keeps_its_first_and_last_events(server, collector):
    trace_id, headers = new_trace()
    stream(server, 200, headers)
    spans = finished(collector, trace_id)
    assert "InferRequest/stream/compute" in spans
    root = spans["InferRequest"]
    assert (root.events["GRPC_WAITREAD_START"], root.events["GRPC_SEND_END"]) == (root.start, root.end)


def test_the_caller_decides_if_its_header_is_valid_and_else_the_rate_does(server, collector):
    good = new_trace()[1]["traceparent"]
    headers = {
        "sampled": good,
        "future": "01" + good[2:] + "-more",
        "unsampled": good[:-1] + "0",
        "zero": f"00-{'0' * 32}-{CALLER}-01",
        "long": good + "-more",
        "junk": "x" * 3000,
    }

    def send():
        for name, header in headers.items():
            infer(server, "echo", id=name, headers={"traceparent": header})
        infer(server, "echo", id="none")

    assert sampled_by(server, collector, send) == {"sampled", "future"}
    post(server, "/v2/trace/setting", {"trace_rate": "1"}).raise_for_status()
    try:
        assert sampled_by(server, collector, send) == {*headers, "none"} - {"unsampled"}
    finally:
        post(server, "/v2/trace/setting", {"trace_rate": None}).raise_for_status()


def test_waiting_spans_are_sent_at_shutdown_and_the_url_keeps_its_secret(tmp_path, collector):
    url = collector.url.replace("//", "//user:hunter2@")
    options = flags(url, "opentelemetry,bsp_schedule_delay=3600000")
    trace_id, headers = new_trace()
    with ServerProcess(write_echo(tmp_path), *options, env={"OTEL_SERVICE_NAME": "ranker"}) as server:
        infer(server, "echo", headers=headers)
        assert get(server, "/v2/trace/setting").json() == {
            "trace_level": ["TIMESTAMPS"],
            "trace_rate": "1000",
            "trace_count": "-1",
            "trace_mode": "opentelemetry",
            "url": collector.url,
            "bsp_max_export_batch_size": "512",
            "bsp_schedule_delay": "3600000",
            "bsp_max_queue_size": "2048",
        }
        assert collector.trace(trace_id) == []
    assert [span.resource["service.name"] for span in collector.trace(trace_id)] == ["ranker"] * 3
    assert "hunter2" not in server.log


def test_a_collector_that_never_answers_costs_no_request_and_no_exit(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"127.0.0.1:{deaf.getsockname()[1]}"
        options = flags(url, "rate=1", "opentelemetry,bsp_max_queue_size=8", "opentelemetry,bsp_schedule_delay=1")
        with ServerProcess(write_echo(tmp_path), *options) as server:
            for _ in range(50):
                infer(server, "echo")
            assert server.stop() == 0
    assert server.log.count("\nW") < 10, server.log
