"""No model or connection takes all of the server's requests, bytes or connections, and the heaviest gives way."""

import contextlib
import functools
import itertools
import json
import select
import socket
import ssl
import sys
import time
from multiprocessing.shared_memory import SharedMemory

import grpc
import h2.connection
import h2.events
import psutil
import pytest
import trustme
from support.bystander import MIB, PENDING_BYTES, Bystander, memory_of, serve_with_bystander
from support.protocol_models import MODES, Wire, post_bytes, tensor, write_probe
from support.triton import wait_until
from tritonclient.grpc import service_pb2, service_pb2_grpc

from despina.testing import write_model

ANSWER = 12 * MIB
REQUESTS = 512
LARGE = f"""
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("y", np.ones({ANSWER}, np.uint8))]) for _ in requests]
"""
# It sends from `execute`, so it can serve nobody else while it waits for a reader.
TALKER = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for number in range(request.inputs()[0].as_numpy().item()):
                if not request.is_cancelled():
                    text = np.array([str(number).ljust(1 << 18)], object)
                    sender.send(pb.InferenceResponse([pb.Tensor("text", text)]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
WRITER = """
import os, time
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        while not os.path.exists(requests[0].inputs()[0].as_numpy().item()):
            time.sleep(0.005)
        return [pb.InferenceResponse([pb.Tensor("text_output", np.array(["done"], object))])]
"""
BINARY = {"inputs": [], "parameters": {"binary_data_output": True}}


def write_models(root):
    config = 'input { name: "x" data_type: TYPE_FP32 dims: [1] optional: true } output { name: "y" %s }'
    write_model(root, "fixed", config % f"data_type: TYPE_UINT8 dims: [{ANSWER}]", {"1/model.py": LARGE})
    write_model(root, "open", config % "data_type: TYPE_UINT8 dims: [-1]", {"1/model.py": LARGE})
    config = """
        input { name: "count" data_type: TYPE_INT32 dims: [1] }
        output { name: "text" data_type: TYPE_STRING dims: [1] }
        model_transaction_policy { decoupled: true }
    """
    write_model(root, "talker", config, {"1/model.py": TALKER})
    config = """
        input { name: "text_input" data_type: TYPE_STRING dims: [1] }
        output { name: "text_output" data_type: TYPE_STRING dims: [1] }
    """
    for name in ("stuck", "quick"):
        write_model(root, name, config, {"1/model.py": WRITER})
    return write_probe(root)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Starts the server of a mode when a test first asks for it."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(mode):
            flags = ("--hosting=thread", "--allow-client-shm=true", f"--max-pending-requests={REQUESTS}")
            root = write_models(tmp_path_factory.mktemp(mode))
            return stack.enter_context(serve_with_bystander(root, *flags, *MODES[mode]))

        def idle(mode):
            """Once it has closed the connections of the test before."""
            root = psutil.Process(start(mode).process.pid)
            processes, listening = [root, *root.children()], {psutil.CONN_LISTEN}
            wait_until(lambda: all({each.status for each in one.net_connections()} <= listening for one in processes))
            return start(mode)

        yield idle


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def grpc_stub(stack, server):
    # Left to itself, the client's window grows with the speed of the link.
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    options.append(("grpc.http2.lookahead_bytes", 1 << 16))
    return service_pb2_grpc.GRPCInferenceServiceStub(stack.enter_context(grpc.insecure_channel(server.grpc, options)))


def call_bystander(stub):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1]}]
    request = service_pb2.ModelInferRequest(model_name="bystander", inputs=inputs, raw_input_contents=[b"four"])
    assert stub.ModelInfer(request, timeout=60).raw_output_contents == [b"four"]


def send_each(stack, server, requests, tls=None):
    wires = []
    for request in requests:
        wires.append(stack.enter_context(Wire(server.http, tls)))
        with contextlib.suppress(ConnectionError):
            wires[-1].send(request)
    return wires


def answered(wires):
    poll = select.poll()
    for wire in wires:
        poll.register(wire.socket, select.POLLIN)
    ready = {descriptor for descriptor, _ in poll.poll(0)}
    return [wire for wire in wires if wire.socket.fileno() in ready]


def is_served(server, request, tls=None):
    with Wire(server.http, tls) as wire, contextlib.suppress(ConnectionError):
        wire.send(request)
        return wire.reply().status == 200
    return False


class DeafGrpc:
    """Makes calls on one connection, and opens no window beyond the first."""

    def __init__(self, stack, server, method, calls):
        """`calls` has the messages of each call."""
        self._connection = connection = h2.connection.H2Connection()
        connection.initiate_connection()
        head = {":method": "POST", ":scheme": "http", ":path": f"/inference.GRPCInferenceService/{method}"}
        head |= {":authority": "here", "content-type": "application/grpc", "te": "trailers"}
        for stream, messages in zip(itertools.count(1, 2), calls):
            connection.send_headers(stream, list(head.items()))
            for message in messages:
                data = message.SerializeToString()
                connection.send_data(stream, b"\0" + len(data).to_bytes(4, "big") + data)
            connection.end_stream(stream)
        self._wire = stack.enter_context(Wire(server.grpc))
        self._wire.send(connection.data_to_send())

    def wait_for(self, kind, count):
        while count > 0:
            data = self._wire.socket.recv(1 << 16)
            assert data, "the server has closed the connection"
            count -= sum(isinstance(event, kind) for event in self._connection.receive_data(data))


@pytest.mark.parametrize(("mode", "model"), [("direct", "open"), ("frontends", "fixed")])
def test_large_answers_that_nobody_reads_stay_in_the_budget_and_their_memory_goes_back(servers, mode, model):
    server, request = servers(mode), post_bytes(f"/v2/models/{model}/infer", BINARY)
    before = memory_of(server)
    with Bystander(server), contextlib.ExitStack() as stack:
        wires = send_each(stack, server, [request] * 200)
        wait_until(lambda: len(answered(wires)) == len(wires))
        statuses = [wire.readline().split()[1] for wire in wires]
        assert set(statuses) == {b"200", b"503"}
        # Those that read nothing are dropped for one that asks for as much.
        wait_until(lambda: is_served(server, request))
    wait_until(lambda: memory_of(server) - before < PENDING_BYTES // 2)


@pytest.mark.parametrize("mode", ["direct", "grpcio"])
def test_large_grpc_answers_that_nobody_reads_stay_in_the_budget(servers, stack, mode):
    server = servers(mode)
    with Bystander(server):
        deaf = DeafGrpc(stack, server, "ModelInfer", [[service_pb2.ModelInferRequest(model_name="open")]] * 100)
        deaf.wait_for(h2.events.ResponseReceived, 100)
        call_bystander(grpc_stub(stack, server))


def test_answers_that_wait_for_their_turn_on_a_stream_stay_in_the_budget(servers, stack, tmp_path):
    server = servers("direct")
    first = service_pb2.ModelInferRequest(
        model_name="probe", parameters={"gate": {"string_param": str(tmp_path / "gate")}}
    )
    # A decoupled model's response does not wait for its turn, so it shows that the server has read them all.
    last = service_pb2.ModelInferRequest(model_name="talker", inputs=[counting(1)])
    with Bystander(server):
        messages = [first, *[service_pb2.ModelInferRequest(model_name="open")] * 100, last]
        DeafGrpc(stack, server, "ModelStreamInfer", [messages]).wait_for(h2.events.ResponseReceived, 1)
        wait_until(lambda: b'pending_request_count{model="open",version="1"} 0' in metrics(server))


def metrics(server):
    with Wire(server.metrics) as wire:
        wire.send(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
        return wire.reply().content


def counting(count):
    return {"name": "count", "datatype": "INT32", "shape": [1], "contents": {"int_contents": [count]}}


def test_unread_answers_count_over_tls_and_a_reader_gets_all_of_one(tmp_path, stack):
    authority, context, pem = trustme.CA(), ssl.create_default_context(), tmp_path / "server.pem"
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    flags = ("--hosting=thread", "--http-use-ssl=true", f"--http-server-cert={pem}", f"--http-server-key={pem}")
    server = stack.enter_context(serve_with_bystander(write_models(tmp_path / "models"), *flags))
    with Bystander(server, tls=context):
        request = post_bytes("/v2/models/open/infer", BINARY, "Connection: close")
        [reader] = send_each(stack, server, [request], context)
        assert reader.reply().content.endswith(b"\1" * ANSWER)
        # One at a time, so that only answers which exist can fill the budget.
        for _ in range(70):
            send_each(stack, server, [request], context)[0].readline()


@pytest.mark.parametrize("mode", MODES)
def test_a_flood_of_requests_to_a_slow_model_leaves_room_even_on_its_own_connection(servers, stack, tmp_path, mode):
    server, gate = servers(mode), tmp_path / "gate"
    stub = grpc_stub(stack, server)
    request = service_pb2.ModelInferRequest(model_name="probe", parameters={"gate": {"string_param": str(gate)}})
    share = REQUESTS // 2 if mode == "frontends" else REQUESTS
    with Bystander(server):
        calls = [stub.ModelInfer.future(request, timeout=60) for _ in range(REQUESTS + 100)]
        wait_until(lambda: sum(not call.done() for call in calls) <= share * 7 // 8)
        call_bystander(stub)
        gate.touch()
        served = sum(call.code() == grpc.StatusCode.OK for call in calls)
    # The bystander's own request may have had one of the places.
    assert share * 7 // 8 - 2 <= served <= share * 7 // 8
    assert all("--max-pending-requests" in call.details() for call in calls if call.code() != grpc.StatusCode.OK)


@pytest.mark.parametrize("route", ["infer", "generate"])
def test_the_heaviest_model_s_requests_are_dropped_with_a_503_for_a_lighter_one_s(servers, stack, tmp_path, route):
    server, gate, most = servers("direct"), tmp_path / "gate", REQUESTS * 7 // 8
    document = {"parameters": {"gate": str(gate)}} | ({"inputs": []} if route == "infer" else {})
    with Bystander(server):
        heavy = send_each(stack, server, [post_bytes(f"/v2/models/probe/{route}", document)] * REQUESTS)
        wait_until(lambda: len(answered(heavy)) >= REQUESTS - most)
        light = send_each(stack, server, [post_bytes("/v2/models/stuck/generate", {"text_input": str(gate)})] * 100)
        wait_until(lambda: len(answered(heavy)) >= 100)
        gate.touch()
        assert {wire.reply().status for wire in light} == {200}
        refusals = [reply for wire in heavy if (reply := wire.reply()).status != 200]
    # One more may have made room for the bystander.
    assert len(refusals) in (100, 101)
    assert all(reply.status == 503 and b"--max-pending-requests" in reply.content for reply in refusals)


def test_uploads_that_stall_give_way_to_a_larger_one(servers, stack):
    server, body = servers("direct"), json.dumps({"inputs": [tensor([1], shape=[1])]}).encode()
    with Bystander(server):
        uploads = (post_bytes(f"/v2/models/m{number}/infer", body.ljust(MIB))[:-1] for number in range(260))
        wires = send_each(stack, server, uploads)
        wait_until(lambda: is_served(server, post_bytes("/v2/models/bystander/infer", body.ljust(8 * MIB))))
        assert {wire.reply().status for wire in answered(wires)} == {503}


def test_unfinished_heads_count(tmp_path, stack):
    server = stack.enter_context(serve_with_bystander(tmp_path, f"--max-pending-bytes={4 * MIB}"))
    with Bystander(server):
        wires = send_each(stack, server, [b"GET / HTTP/1.1\r\nCookie: " + b"x" * 60_000] * 200)
        wait_until(lambda: (len(wires) - len(answered(wires))) * 60_000 <= 4 * MIB, timeout=30)


def test_callers_without_a_key_count_as_one_and_give_way(tmp_path, stack):
    key = "valid-key-0123456789"
    (tmp_path / "keys").write_text(f"inference {key}\n")
    flags = (f"--api-key-file={tmp_path / 'keys'}", f"--max-pending-bytes={MIB}")
    server = stack.enter_context(serve_with_bystander(tmp_path / "models", *flags))
    body = json.dumps({"inputs": [tensor([1], shape=[1])]}).encode().ljust(MIB // 4)
    with Bystander(server, key=key):
        wires = send_each(stack, server, (post_bytes(f"/v2/{number}", b" " * 16_000)[:-1] for number in range(100)))
        wait_until(lambda: len(answered(wires)) > 30)
        assert is_served(server, post_bytes("/v2/models/bystander/infer", body, f"Authorization: Bearer {key}"))


def test_an_extension_s_route_counts_towards_the_model_that_it_calls(servers, stack, tmp_path):
    server = servers("direct")

    def complete(model):
        return post_bytes("/v1/completions", {"model": model, "prompt": str(tmp_path / model)})

    (tmp_path / "quick").touch()
    with Bystander(server):
        wires = send_each(stack, server, [complete("stuck")] * REQUESTS)
        wait_until(lambda: len(answered(wires)) >= REQUESTS // 8)
        assert is_served(server, complete("quick"))
        assert {wire.reply().status for wire in answered(wires)} == {503}
        (tmp_path / "stuck").touch()


def test_inputs_in_shared_memory_count(servers, stack, tmp_path):
    server, gate, size = servers("direct"), tmp_path / "gate", 8 * MIB
    memory = SharedMemory(create=True, size=size)
    stack.callback(memory.unlink)
    stack.callback(memory.close)
    region = {"key": f"/{memory.name}", "byte_size": size}
    assert is_served(server, post_bytes("/v2/systemsharedmemory/region/r/register", region))
    place = {"shared_memory_region": "r", "shared_memory_byte_size": size}
    x = {"name": "x", "datatype": "FP32", "shape": [size // 4], "parameters": place}
    request = post_bytes("/v2/models/probe/infer", {"inputs": [x], "parameters": {"gate": str(gate)}})
    fitting = PENDING_BYTES * 7 // 8 // size - 1
    with Bystander(server):
        wires = send_each(stack, server, [request] * 100)
        wait_until(lambda: len(answered(wires)) >= 100 - fitting)
        gate.touch()
        assert sorted(wire.reply().status for wire in wires) == [200] * fitting + [503] * (100 - fitting)


def talk_over_http(stack, server, count):
    """The number of each response, read only when asked."""
    with Wire(server.http) as wire:
        wire.send(post_bytes("/v2/models/talker/generate_stream", {"count": count}).replace(b"HTTP/1.1", b"HTTP/1.0"))
        while line := wire.readline():
            if line.startswith(b"data: "):
                yield int(json.loads(line[6:])["text"])


def talk_over_grpc(stack, server, count):
    request = service_pb2.ModelInferRequest(model_name="talker", inputs=[counting(count)])
    for each in grpc_stub(stack, server).ModelStreamInfer(iter([request]), timeout=60):
        yield int(each.infer_response.raw_output_contents[0][4:])


@pytest.mark.parametrize(("mode", "talk"), [("direct", talk_over_http), ("direct", talk_over_grpc)])
def test_a_stream_s_share_is_buffered_so_that_its_model_goes_on_to_others(servers, stack, mode, talk):
    server = servers(mode)
    with Bystander(server):
        behind = talk(stack, server, 60)
        assert next(behind) == 0
        assert list(talk(stack, server, 2)) == [0, 1]
        assert list(behind) == list(range(1, 60))


def test_a_stream_that_stalls_past_its_share_is_dropped_and_one_that_is_slow_is_not(servers, stack):
    """Each server has one stream, so that their waits overlap."""
    cases = [(servers("direct"), talk_over_http), (servers("grpcio"), talk_over_grpc)]
    slow_server = servers("frontends")
    with Bystander(cases[0][0]):
        stalled = [talk(stack, server, 10**6) for server, talk in cases]
        assert [next(stream) for stream in stalled] == [0, 0]
        slow = talk_over_grpc(stack, slow_server, 200)
        others = send_each(stack, cases[0][0], [post_bytes("/v2/models/talker/generate", {"count": 1})])
        others += send_each(stack, cases[1][0], [post_bytes("/v2/models/talker/generate", {"count": 1})])
        numbers = []
        for number in slow:
            numbers.append(number)
            if len(answered(others)) < 2:
                time.sleep(0.1)  # This is how slow it is, and no wait for an event.
        assert numbers == list(range(200))
        assert [wire.reply().status for wire in others] == [200, 200]
        with contextlib.suppress(ConnectionError, ValueError):
            assert sum(1 for _ in stalled[0]) < 1000
        with pytest.raises(grpc.RpcError, match="had stopped reading"):
            list(stalled[1])


def test_connections_follow_the_limit_on_open_files_and_the_crowd_makes_room(tmp_path, stack):
    root, gate = write_probe(tmp_path / "models"), tmp_path / "gate"
    limited = ("sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", sys.executable, "-m", "despina")
    server = stack.enter_context(serve_with_bystander(root, "--hosting=thread", command=limited))
    assert "the limit of 256 open files allows 128 connections" in server.log
    waiting = post_bytes("/v2/models/probe/infer", {"inputs": [], "parameters": {"gate": str(gate)}})
    small = post_bytes("/v2/models/bystander/infer", {"inputs": [tensor([1], shape=[1])]})
    crowds = [(server.http, b""), (server.grpc, b""), (server.http, small[:20]), (server.http, waiting)]
    with Bystander(server):
        for address, request in crowds:
            with contextlib.ExitStack() as crowd:
                for _ in range(300):
                    # The crowd is another client than the bystander.
                    connection = socket.create_connection(address.split(":"), source_address=("127.0.0.2", 0))
                    crowd.enter_context(connection).sendall(request)
                assert is_served(server, small)
                call_bystander(grpc_stub(crowd, server))
    assert "cannot accept" not in server.log
