"""Overload, slow clients and shutdown."""

import contextlib
import gzip
import json
import signal
import socket
import ssl
import time
from pathlib import Path

import grpc
import httpx
import numpy as np
import psutil
import pytest
import trustme
from support.protocol_models import MODES, Wire, post_bytes, tensor, write_probe
from support.triton import wait_until
from tritonclient.grpc import service_pb2, service_pb2_grpc

from despina import Response
from despina.base.records import Request
from despina.frontends.http.inference import takes_long
from despina.protocol.plan import ResponsePlan
from despina.testing import ServerProcess, write_model

INFER = "/v2/models/probe/infer"
LIVE = b"GET /v2/health/live HTTP/1.1\r\n\r\n"
LARGE = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("y", np.zeros(30_000_000, np.uint8))]) for _ in requests]
"""
ASK_LARGE = post_bytes("/v2/models/large/infer", {"inputs": [], "parameters": {"binary_data_output": True}})


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = write_probe(tmp_path_factory.mktemp("models"))
    config = """
        input { name: "x" data_type: TYPE_FP32 dims: [1] optional: true }
        output { name: "y" data_type: TYPE_UINT8 dims: [-1] }
    """
    write_model(root, "large", config, {"1/model.py": LARGE})
    return root


@pytest.fixture
def tls(tmp_path):
    """The server's flags, and a client's context."""
    authority, context, pem = trustme.CA(), ssl.create_default_context(), tmp_path / "server.pem"
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    return ("--http-use-ssl=true", f"--http-server-cert={pem}", f"--http-server-key={pem}"), context


@contextlib.contextmanager
def serving(repository, *flags):
    with (
        ServerProcess(repository, "--hosting=thread", *flags) as server,
        grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        server.stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        yield server


def get(address, path):
    return httpx.get(f"http://{address}{path}", trust_env=False, timeout=60)


def held(gate):
    return post_bytes(INFER, {"inputs": [], "parameters": {"gate": str(gate)}})


def held_over_grpc(server, gate):
    message = service_pb2.ModelInferRequest(model_name="probe", parameters={"gate": {"string_param": str(gate)}})
    return server.stub.ModelInfer.future(message, timeout=60)


def wait_until_dropped(server, wire):
    port, process = wire.socket.getsockname()[1], psutil.Process(server.process.pid)
    wait_until(lambda: all(each.raddr[1:] != (port,) for each in process.net_connections()))


def wait_for_queue(server, length):
    line = f'nv_inference_pending_request_count{{model="probe",version="1"}} {length}\n'
    wait_until(lambda: line in get(server.metrics, "/metrics").text)


@pytest.mark.parametrize("mode", ["direct", "grpcio"])
def test_past_the_limit_of_requests_comes_a_503_and_probes_still_answer(repository, tmp_path, mode):
    gate = tmp_path / "gate"
    with (
        serving(repository, "--max-pending-requests=2", *MODES[mode]) as server,
        Wire(server.http) as one,
        Wire(server.http) as extra,
    ):
        one.send(held(gate))
        two = held_over_grpc(server, gate)
        wait_until(gate.with_suffix(".entered").exists)
        wait_for_queue(server, 1)
        for request in (held(gate), post_bytes("/v2/models/probe/generate", {})):
            extra.send(request)
            response = extra.reply()
            assert (response.status, response.getheader("Retry-After")) == (503, "1")
            assert b"--max-pending-requests" in response.content
        assert held_over_grpc(server, gate).code() == grpc.StatusCode.UNAVAILABLE
        for path in ("health/live", "health/ready", "models/probe/ready"):
            assert get(server.http, f"/v2/{path}").status_code == 200
        assert server.stub.ServerReady(service_pb2.ServerReadyRequest()).ready
        gate.touch()
        assert (one.reply().status, two.code()) == (200, grpc.StatusCode.OK)
        extra.send(held(gate))
        assert extra.reply().status == 200
        wait_until(lambda: 'protocol="http",reason="overload"} 2' in get(server.metrics, "/metrics").text)


def test_bodies_that_are_still_arriving_count_against_the_budget(repository):
    request = post_bytes(INFER, json.dumps({"inputs": []}).encode().ljust(600_000))

    def status():
        with Wire(server.http) as other:
            other.send(request)
            return other.reply().status

    with serving(repository, "--max-pending-bytes=1000000") as server:
        with Wire(server.http) as slow:
            slow.send(request[:-1])
            # The other is as heavy, so it is refused until this one has stalled. Then this one is dropped for it.
            wait_until(lambda: status() == 503)
            wait_until(lambda: status() == 200)
            assert slow.reply().status == 503
        # With nothing else held, any body that the size limit allows is served.
        with Wire(server.http) as alone:
            alone.send(post_bytes(INFER, {"inputs": [tensor([1.5] * 500_000, shape=[500_000])]}))
            assert alone.reply().status == 200


@pytest.mark.parametrize("route", ["infer", "generate"])
def test_a_compressed_body_counts_at_its_full_size_until_it_is_answered(repository, tmp_path, route):
    def request(**parameters):
        document = {"parameters": parameters} | ({"inputs": []} if route == "infer" else {})
        body = gzip.compress(json.dumps(document).encode().ljust(600_000))
        return post_bytes(f"/v2/models/probe/{route}", body, "Content-Encoding: gzip")

    with serving(repository, "--max-pending-bytes=1000000") as server, Wire(server.http) as one:
        one.send(request(gate=str(tmp_path / "gate")))
        wait_until((tmp_path / "gate.entered").exists)
        with Wire(server.http) as other:
            other.send(post_bytes("/v2/repository/index", b" " * 600_000))
            assert other.reply().status == 503
        (tmp_path / "gate").touch()
        assert one.reply().status == 200
        one.send(request())
        assert one.reply().status == 200


def test_a_request_counts_for_as_long_as_its_route_works_after_a_hang_up(tmp_path):
    gate = tmp_path / "gate"
    code = f"""
import pathlib, time

class TritonPythonModel:
    def initialize(self, args):
        pathlib.Path("{gate}.entered").touch()
        while not pathlib.Path("{gate}").exists():
            time.sleep(0.005)

    def execute(self, requests):
        pass
"""
    config = 'input { name: "x" data_type: TYPE_FP32 dims: [1] } output { name: "y" data_type: TYPE_FP32 dims: [1] }'
    write_model(tmp_path / "models", "slow", config, {"1/model.py": code})
    with serving(tmp_path / "models", "--max-pending-requests=1", "--model-control-mode=explicit") as server:
        with Wire(server.http) as wire:
            wire.send(post_bytes("/v2/repository/models/slow/load", {}))
            wait_until((tmp_path / "gate.entered").exists)
            wire.socket.shutdown(socket.SHUT_WR)
            assert wire.read() == b""
        status = get(server.http, "/v2").status_code
        gate.touch()
        assert status == 503
        wait_until(lambda: get(server.http, "/v2").status_code == 200)


@pytest.mark.parametrize(
    ("large", "heavy"),
    [({}, True), ({"binary_data": True}, False), ({"shared_memory_region": "r", "shared_memory_byte_size": 1}, False)],
)
def test_only_an_answer_with_much_text_is_written_in_a_thread(large, heavy):
    plan, request = ResponsePlan(), Request("m", "", {})
    plan.read_output(request, "large", large)
    plan.read_output(request, "small", {"binary_data": True})
    assert takes_long(Response({"large": np.zeros(10**5), "small": np.zeros(1)}), plan, "") == heavy


def test_while_every_connection_is_busy_only_probes_are_served(repository, tmp_path):
    with (
        ServerProcess(repository, "--hosting=thread", "--max-connections=1") as server,
        Wire(server.http) as busy,
    ):
        busy.send(held(tmp_path / "gate"))
        wait_until((tmp_path / "gate.entered").exists)
        assert get(server.http, "/v2/health/ready").status_code == 200
        assert "--max-connections" in get(server.http, "/v2").json()["error"]
        (tmp_path / "gate").touch()
        assert busy.reply().status == 200
        wait_until(lambda: get(server.http, "/v2").status_code == 200)


def test_slow_and_idle_connections_time_out_but_slow_models_do_not(repository, tmp_path):
    flags = [f"--{state}-timeout-secs=1" for state in ("read", "idle", "write")]
    with serving(repository, *flags) as server, contextlib.ExitStack() as stack:
        silent, idle, head, body, deaf, patient = (stack.enter_context(Wire(server.http)) for _ in range(6))
        patient.send(held(tmp_path / "gate"))
        idle.send(LIVE)
        head.send(LIVE[:9])
        body.send(held("x")[:-3])
        deaf.send(ASK_LARGE)
        assert (idle.reply().status, head.reply().status, body.reply().status) == (200, 408, 408)
        assert [wire.read() for wire in (silent, idle, head, body)] == [b""] * 4
        wait_until_dropped(server, deaf)
        (tmp_path / "gate").touch()
        assert patient.reply().status == 200


def test_an_answer_larger_than_the_budget_is_served_and_counts_only_until_it_is_read(repository):
    with serving(repository, "--max-pending-bytes=10000000") as server, Wire(server.http) as reader:
        for _ in range(3):
            reader.send(ASK_LARGE)
            assert len(reader.reply().content) > 30_000_000


def test_a_client_that_reads_nothing_times_out_over_tls_too(repository, tls):
    with serving(repository, "--write-timeout-secs=1", *tls[0]) as server, Wire(server.http, tls[1]) as deaf:
        deaf.send(ASK_LARGE)
        assert deaf.readline().startswith(b"HTTP/1.1 200")
        wait_until_dropped(server, deaf)


@pytest.mark.parametrize("secure", [False, True])
def test_connections_that_are_kept_open_do_not_hold_up_the_exit(repository, tls, secure):
    flags, context = tls if secure else ((), None)
    with serving(repository, "--exit-timeout-secs=600", *flags) as server, contextlib.ExitStack() as stack:
        idle, reading, refused = (stack.enter_context(Wire(server.http, context)) for _ in range(3))
        idle.send(LIVE)
        reading.send(ASK_LARGE)
        refused.send(post_bytes(INFER, b"{}", "Origin: null")[:-1])
        assert (idle.reply().status, refused.reply().status) == (200, 403)
        assert reading.readline().startswith(b"HTTP/1.1 200")
        server.process.terminate()
        # Like a client's pool, it does not answer the server's farewell.
        idle.socket.settimeout(20)
        assert idle.read() == socket.socket.recv(idle.socket, 1) == b""
        assert len(reading.read().partition(b"\r\n\r\n")[2]) > 30_000_000
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_accepted_requests_finish(repository, tmp_path, mode, number):
    gate = tmp_path / "gate"
    with (
        serving(repository, *MODES[mode]) as server,
        Wire(server.http) as running,
        Wire(server.http) as arriving,
        Wire(server.http) as idle,
    ):
        running.send(held(gate))
        wait_until(gate.with_suffix(".entered").exists)
        arriving.send(held(gate)[:-1])
        queued = held_over_grpc(server, gate)
        wait_for_queue(server, 1)
        server.process.send_signal(number)
        assert idle.read() == b""
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(server.http.split(":")).close()
        arriving.send(held(gate)[-1:])
        gate.touch()
        for wire in (running, arriving):
            response = wire.reply()
            assert (response.status, response.getheader("Connection")) == (200, "close")
        assert queued.code() == grpc.StatusCode.OK
        assert server.process.wait(60) == 0


def test_during_the_exit_delay_it_is_unready_and_still_serves(repository):
    with serving(repository, "--exit-delay-secs=300") as server:
        server.process.terminate()
        wait_until(lambda: get(server.http, "/v2/health/ready").status_code == 400)
        with Wire(server.http) as wire:
            wire.send(post_bytes(INFER, {"inputs": []}))
            response = wire.reply()
        assert (response.status, response.getheader("Connection")) == (200, "close")
        assert server.stop(signal.SIGINT) == 0


def test_the_exit_timeout_ends_what_will_not_finish(repository, tmp_path):
    with serving(repository, "--exit-timeout-secs=0.5") as server, Wire(server.http) as wire:
        wire.send(held(tmp_path / "gate"))
        wait_until((tmp_path / "gate.entered").exists)
        assert server.stop() == 0
        response = wire.reply()
    assert response.status == 503 and b"closed before it could answer" in response.content


def test_a_new_frontend_starts_with_the_keys_and_certificates_in_force(repository, tmp_path, tls):
    keys, revoked, valid = tmp_path / "keys.txt", "revoked-0123456789", "valid-key-0123456789"
    keys.write_text(f"inference {revoked}\n")

    def status(key):
        with Wire(server.http, tls[1]) as wire:
            wire.send(post_bytes(INFER, {"inputs": []}, f"Authorization: Bearer {key}"))
            return wire.reply().status

    def replace_keys(text):
        (tmp_path / "draft").write_text(text)
        (tmp_path / "draft").replace(keys)

    with serving(repository, *MODES["frontends"], f"--api-key-file={keys}", *tls[0]) as server:
        replace_keys(f"inference {valid}\n")
        wait_until(lambda: server.log.count("has changed, and holds 1 keys") == 3)
        replace_keys("faulty\n")
        (tmp_path / "server.pem").unlink()
        for frontend in psutil.Process(server.process.pid).children():
            frontend.kill()
        wait_until(lambda: server.log.count("has taken over") == 2)
        assert [status(key) for key in (valid, valid, revoked, revoked)] == [200, 200, 401, 401]
        replace_keys(f"inference {revoked}\n")
        wait_until(lambda: status(revoked) == status(revoked) == 200)


def test_workers_and_frontends_that_have_gone_leave_no_shared_memory_behind(repository):
    def arenas():
        return Path(f"/proc/{server.process.pid}/maps").read_text().count("memfd:despina")

    flags = ("--model-control-mode=explicit", "--load-model=probe", "--frontends=2")
    with ServerProcess(repository, *flags) as server:
        assert arenas() == 6
        for child in psutil.Process(server.process.pid).children():
            child.kill()
        wait_until(lambda: server.log.count("has taken over") == 2 and "is back" in server.log)
        assert arenas() == 6
        httpx.post(f"http://{server.http}/v2/repository/models/probe/unload", trust_env=False).raise_for_status()
        server.wait_for_log("unloaded 'probe'")
        assert arenas() == 4


def test_connections_that_the_frontends_have_no_room_for_are_served_once_they_catch_up(repository):
    with serving(repository, *MODES["frontends"]) as server, contextlib.ExitStack() as stack:
        engine = psutil.Process(server.process.pid)
        before, wires = engine.num_fds(), []
        try:
            for frontend in engine.children():
                frontend.suspend()
            # The engine keeps a connection only when no frontend's socket has room for it.
            while engine.num_fds() < before + 50:
                wires += [stack.enter_context(Wire(server.http)) for _ in range(20)]
        finally:
            for frontend in engine.children():
                frontend.resume()
        wires[-1].send(b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert wires[-1].reply().status == 200


def test_a_frontend_that_dies_is_replaced_and_none_outlives_the_server(repository, tmp_path):
    with serving(repository, *MODES["frontends"]) as server, Wire(server.http) as wire:
        frontends = psutil.Process(server.process.pid).children()
        assert len(frontends) == 2
        wire.send(held(tmp_path / "gate"))
        wait_until((tmp_path / "gate.entered").exists)
        for frontend in frontends:
            frontend.kill()
        wait_until((tmp_path / "gate.cancelled").exists)
        wait_until(lambda: server.log.count("starting another") == 2)
        # This connection waits for a successor.
        assert get(server.http, "/v2/models/probe").json()["name"] == "probe"
        wait_until(lambda: server.log.count("has taken over") == 2)
        successors = psutil.Process(server.process.pid).children()
        server.stop(signal.SIGKILL)
        deadline = time.monotonic() + 60
        while any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in successors):
            assert time.monotonic() < deadline
            time.sleep(0.02)
