"""What the benchmarks' load generator really sends, and which runs they refuse. Nothing here is timed."""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks import generator, rpc, stock_client, traffic, wire
from benchmarks.generator import Clients
from benchmarks.method import BenchmarkError, Options
from benchmarks.servers import DESPINA, serve
from benchmarks.suites import requests as requests_suite
from benchmarks.workloads import image, tiny

POOL, SENT = 16, 160
CORE = max(os.sched_getaffinity(0))


def calls(encode, workload=tiny):
    return [request.call for request in traffic.real(workload, encode)[:POOL]]


@pytest.fixture
def http():
    """A server that keeps every request, and answers with the status and headers that it is told to."""
    state = SimpleNamespace(seen=[], status=200, headers={})

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            state.seen.append(SimpleNamespace(path=self.path, headers=self.headers, body=body, connection=self))
            if state.status is None:
                self.close_connection = True
                return
            self.send_response(state.status)
            for name, value in {"Content-Length": "2", **state.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"{}")

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        state.port = server.server_port
        yield state
        server.shutdown()


@pytest.fixture
def grpc_server():
    """grpcio's server, which keeps every call, and refuses those to other models than `tiny`."""
    seen = []

    class Service(service_pb2_grpc.GRPCInferenceServiceServicer):
        def ModelInfer(self, request, context):
            metadata = dict(context.invocation_metadata())
            seen.append(SimpleNamespace(request=request, headers=metadata, seconds=context.time_remaining()))
            if request.model_name != "tiny":
                context.abort(grpc.StatusCode.NOT_FOUND, "unknown")
            return service_pb2.ModelInferResponse(id=request.id)

        def ModelStreamInfer(self, requests, context):
            """Answers each pair in reverse order."""
            for first in requests:
                for request in (next(requests), first):
                    seen.append(SimpleNamespace(request=request))
                    output = {"name": "y", "datatype": "FP32", "shape": [1, 16]}
                    echo = {"id": request.id, "outputs": [output], "raw_output_contents": request.raw_input_contents}
                    error = "" if request.model_name == "tiny" else "unknown"
                    yield service_pb2.ModelStreamInferResponse(infer_response=echo, error_message=error)

    server = grpc.server(ThreadPoolExecutor(4))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield SimpleNamespace(port=port, seen=seen)
    server.stop(None).wait()


def assert_no_header_recurs(seen):
    for name, form in {
        "x-request-id": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
        "x-forwarded-for": r"10(\.\d{1,3}){3}",
        "traceparent": r"00-[0-9a-f]{32}-[0-9a-f]{16}-01",
    }.items():
        values = [each.headers[name] for each in seen if name in each.headers]
        assert len(set(values)) == len(values)
        assert all(re.fullmatch(form, value) for value in values)
        assert len(values) == (pytest.approx(len(seen) / 2, rel=0.4) if name == "traceparent" else len(seen))


def test_no_http_request_recurs_when_the_pool_wraps_around(http):
    run = generator.send(http.port, calls(wire.json_call), Clients(4), requests=SENT)
    assert len(run.answered()) == len(http.seen) == SENT
    assert_no_header_recurs(http.seen)
    documents = [json.loads(each.body) for each in http.seen]
    assert len({document["id"] for document in documents}) == SENT
    assert {tuple(document["inputs"][0]["data"]) for document in documents} == {
        tuple(inputs["x"].ravel().tolist()) for inputs, _ in tiny.samples[:POOL]
    }
    assert len({len(each.body) for each in http.seen}) > POOL / 2
    assert len({each.connection for each in http.seen}) == 4


def test_a_python_client_s_requests_do_not_recur_either(http):
    with wire.Connection(http.port) as connection:
        for call in calls(wire.json_call) * 2:
            connection.exchange(call.encode())
    assert_no_header_recurs(http.seen)
    assert len({json.loads(each.body)["id"] for each in http.seen}) == 2 * POOL


def test_no_grpc_call_recurs_when_the_pool_wraps_around(grpc_server):
    run = generator.send(grpc_server.port, calls(rpc.grpc_call), Clients(2, depth=4), requests=SENT)
    assert len(run.answered()) == len({each.request.id for each in grpc_server.seen}) == SENT
    assert_no_header_recurs(grpc_server.seen)
    deadlines = [each.seconds for each in grpc_server.seen]
    assert max(deadlines) < 80 and max(deadlines) - min(deadlines) > 10


def test_the_control_is_one_request(http):
    generator.send(http.port, [each.call for each in traffic.repeated(tiny, wire.json_call)], Clients(2), requests=8)
    assert len({(str(each.headers), each.body) for each in http.seen}) == 1


def test_a_stream_s_answers_are_matched_to_their_requests(grpc_server):
    run = generator.send(grpc_server.port, calls(rpc.stream_call), Clients(1, depth=4), requests=SENT)
    assert (len(run.answered()), len(run.answers)) == (SENT, POOL)
    for index, answer in run.answers.items():
        assert (rpc.tensors(answer, wire.Protocol.GRPC_STREAM)["y"] == tiny.samples[index][0]["x"]).all()


@pytest.mark.parametrize("asked", [True, False], ids=["by the client", "by the server"])
def test_a_closed_connection_is_replaced(http, asked):
    pool = traffic.real(tiny)[:POOL]
    if asked:
        pool = traffic.with_headers(pool, {"Connection": "close"})
    else:
        http.headers = {"Connection": "close"}
    generator.send(http.port, [request.call for request in pool], Clients(2), requests=20).check()
    assert len({each.connection for each in http.seen}) == 20


def test_a_schedule_s_latencies_count_from_its_times(http):
    run = generator.send(http.port, calls(wire.json_call), Clients(1), schedule=[0, 0, 0, 0.05])
    assert run.timings["due"].tolist() == [0, 0, 0, 0.05]
    # On one connection, each of the first three waits for the one before.
    assert (run.timings["latency"][:3] == sorted(run.timings["latency"][:3])).all()
    assert run.seconds == pytest.approx(0.05 + run.timings["latency"][3])
    assert run.timings["latency"][3] > 0


@contextlib.contextmanager
def raw_connection(pool, clients):
    """The socket on which the generator's bytes arrive. Closing it with no answer fails the run."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        listener.settimeout(60)
        run = thread.submit(generator.send, listener.getsockname()[1], pool, clients, requests=clients.depth)
        with listener.accept()[0] as connection:
            yield connection
        with pytest.raises(BenchmarkError, match="closed"):
            run.result()


def test_a_delayed_body_does_not_travel_with_its_head():
    with raw_connection(calls(wire.json_call), Clients(1, body_delay=3600)) as connection:
        assert connection.recv(65536).endswith(b"\r\n\r\n")


def test_large_grpc_calls_are_interleaved():
    data, settings, window_update = 0, 4, 8
    with raw_connection(calls(rpc.grpc_call, image), Clients(1, depth=3)) as connection:
        window = 1 << 30
        connection.sendall(struct.pack(">xHBxIHI", 6, settings, 0, 4, window))
        connection.sendall(struct.pack(">xHBxII", 4, window_update, 0, window))
        streams = []
        with connection.makefile("rb") as frames:
            frames.read(len(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"))
            while len(streams) < 60:
                size, kind, stream = struct.unpack(">xHBxI", frames.read(9))
                frames.read(size)
                if kind == data:
                    streams.append(stream)
    assert max(len(list(frames)) for _, frames in itertools.groupby(streams)) <= 2


@pytest.mark.parametrize(("status", "may_shed"), [(302, False), (400, True), (500, True), (503, False)])
def test_a_run_with_a_failed_http_request_gives_no_figure(http, status, may_shed):
    http.status = status
    run = generator.send(http.port, calls(wire.json_call), Clients(1), requests=3)
    with pytest.raises(BenchmarkError, match=f"(?s)3 of 3 requests failed.*{status}"):
        run.check(may_shed)


def test_a_run_with_a_lost_request_gives_no_figure(http):
    http.status = None
    with pytest.raises(BenchmarkError, match="without an answer"):
        generator.send(http.port, calls(wire.json_call), Clients(1), requests=3)


@pytest.mark.parametrize("encode", [rpc.grpc_call, rpc.stream_call])
def test_a_run_with_one_failed_grpc_call_gives_no_figure(grpc_server, encode):
    pool = [*calls(encode)[:3], traffic.real(tiny, encode, ["absent"])[0].call]
    with pytest.raises(BenchmarkError, match=r"(?s)1 of 4 requests failed.*unknown"):
        generator.send(grpc_server.port, pool, Clients(1, depth=2), requests=4).check()


def ask(client, library, id, **binary):
    x = library.InferInput("x", [1, 16], "FP32").set_data_from_numpy(tiny.inputs()["x"], **binary)
    outputs = [library.InferRequestedOutput("y", **binary)]
    client.infer("tiny", [x], outputs=outputs, request_id=id, parameters=stock_client.parameters(id))


@pytest.mark.parametrize("binary", [False, True])
def test_tritonclient_s_http_requests_are_what_it_sends(http, binary):
    with tritonclient.http.InferenceServerClient(f"127.0.0.1:{http.port}") as client:
        ask(client, tritonclient.http, "0123456789abcdef", binary_data=binary)
    call = (stock_client.binary_call if binary else stock_client.json_call)("tiny", tiny.inputs(), "0123456789abcdef")
    (sent,) = http.seen
    assert (sent.path, sent.body) == (call.path, call.body)
    assert set(sent.headers) == {"Host", "Content-Length", *call.headers}


def test_tritonclient_s_grpc_requests_are_what_it_sends(grpc_server):
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{grpc_server.port}") as client:
        ask(client, tritonclient.grpc, "0123456789abcdef")
    call = stock_client.grpc_call("tiny", tiny.inputs(), "0123456789abcdef")
    assert grpc_server.seen[0].request == service_pb2.ModelInferRequest.FromString(call.body[5:])


def test_a_wrong_answer_or_count_gives_no_figure(tmp_path):
    for name in ("tiny", "other"):
        dataclasses.replace(tiny, name=name).write(tmp_path, DESPINA)
    first, second = traffic.real(tiny)[:2]
    with serve(DESPINA, tmp_path, CORE) as server:
        assert len(traffic.run(server, [first, second], Clients(2), count=10).answered()) == 10
        with pytest.raises(BenchmarkError, match="gave a wrong 'y'"):
            traffic.run(server, [first, second._replace(expected=first.expected)], Clients(2), count=10)
        with pytest.raises(BenchmarkError, match="counted 0 inferences of other, and its clients 10"):
            traffic.run(server, [first._replace(model="other")], Clients(2), count=10)


def test_every_kind_of_request_is_served(tmp_path):
    rows = list(requests_suite.ROWS)
    table = requests_suite.run(Options(1, 0.02, rows, tmp_path, CORE, baseline=False, control=False))
    assert [figure.value > 0 for figure in table.figures] == [True] * len(rows)
