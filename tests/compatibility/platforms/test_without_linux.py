"""A real server with workers and frontends, and without the facilities that only Linux has."""

import contextlib
import http.client
import os
import signal
import ssl
import subprocess
import sys
import time
import uuid
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import trustme
from support.onnx_models import identity, onnx_file
from support.protocol_models import ECHO
from support.triton import wait_until
from tritonclient.http import InferInput, InferRequestedOutput
from tritonclient.utils import shared_memory

from despina.testing import ServerProcess, write_model
from despina.testing.protocols import PROTOCOLS, ask, http_client

LIKE_MACOS = {"PYTHONPATH": str(Path(__file__).with_name("like_macos"))}
TENSORS = 'input { name: "x" data_type: TYPE_FP32 dims: -1 } output { name: "y" data_type: TYPE_FP32 dims: -1 }'
DELAY = 0.05


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    write_model(repository, "worker", TENSORS, {"1/model.py": ECHO})
    write_model(repository, "thread", TENSORS, onnx_file(identity("FP32", [None])))
    waiting = f"max_batch_size: 8 dynamic_batching {{ max_queue_delay_microseconds: {int(DELAY * 1e6)} }}"
    write_model(repository, "waiting", waiting, onnx_file(identity("FP32", [None, 2])))
    flags = ("--frontends=2", "--allow-client-shm=true", "--model-control-mode=explicit", "--load-model=*")
    with ServerProcess(repository, *flags, env=LIKE_MACOS) as server:
        yield server
        remaining = children(server)
        assert server.stop() == 0
    wait_until(lambda: all(map(has_ended, remaining)))
    assert "Traceback" not in server.log


def children(server, word=""):
    found = []
    for child in psutil.Process(server.process.pid).children():
        with contextlib.suppress(psutil.Error):
            found += [child] * (word in " ".join(child.cmdline()))
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def echo(server, protocol, model, *sizes):
    sent = [np.arange(size, dtype=np.float32) for size in sizes]
    for x, answer in zip(sent, ask(server, protocol, model, [({"x": x}, ()) for x in sent]), strict=True):
        np.testing.assert_array_equal(answer["y"], x)


def test_no_process_has_a_memfd_or_a_timerfd(server):
    processes = [psutil.Process(server.process.pid), *children(server)]
    assert len(processes) == 4
    for process in processes:
        held = Path(f"/proc/{process.pid}/maps").read_text()
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                held += os.readlink(descriptor)
        assert "memfd:despina" not in held and "timerfd" not in held


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("model", ["worker", "thread"])
def test_small_and_large_tensors_cross_between_processes(server, protocol, model):
    echo(server, protocol, model, 1, 150_528, 16, 1_000_000, *range(1, 20))


def test_a_lone_request_waits_out_the_queue_delay(server):
    began = time.monotonic()
    assert ask(server, "http", "waiting", [({"x": np.float32([[1, 2]])}, ())])[0]["y"].tolist() == [[1, 2]]
    assert time.monotonic() - began >= DELAY


def test_a_client_s_shared_memory(server):
    x, key = np.float32([1, 2, 3, 4]), f"/despina-{uuid.uuid4().hex[:8]}"
    region = shared_memory.create_shared_memory_region("io", key, 48)
    try:
        shared_memory.set_shared_memory_region(region, [x], offset=16)
        output = InferRequestedOutput("y")
        output.set_shared_memory("io", 16, offset=16)
        with http_client(server) as client:
            client.register_system_shared_memory("io", key, 32, offset=16)
            client.infer("worker", [InferInput("x", [4], "FP32").set_shared_memory("io", 16)], outputs=[output])
            client.unregister_system_shared_memory("io")
        assert shared_memory.get_contents_as_numpy(region, np.float32, [4], offset=32).tolist() == x.tolist()
    finally:
        shared_memory.destroy_shared_memory_region(region)


def test_metrics_and_model_control(server):
    assert "nv_cpu_memory_total_bytes " in httpx.get(f"http://{server.metrics}/metrics", timeout=60).text
    with http_client(server) as client:
        client.unload_model("thread")
        wait_until(lambda: not client.is_model_ready("thread"))
        client.load_model("thread")
    echo(server, "grpc", "thread", 3)


def test_the_limit_on_open_files_rises_as_far_as_it_may(server):
    assert psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_NOFILE)[0] == 10240


def test_a_connection_stays_open_in_the_engine_until_its_frontend_has_it(server):
    engine, frontends = psutil.Process(server.process.pid), children(server, "frontend_processes")

    def held():
        return any(each.raddr == client.sock.getsockname() for each in engine.net_connections("tcp4"))

    with contextlib.closing(http.client.HTTPConnection(server.http, timeout=60)) as client:
        try:
            for frontend in frontends:
                frontend.suspend()
            wait_until(lambda: all(frontend.status() == psutil.STATUS_STOPPED for frontend in frontends))
            client.request("GET", "/v2/health/live")
            wait_until(held)
            # The engine's own port has answered, so its loop has finished handing the connection over.
            httpx.get(f"http://{server.metrics}/metrics", timeout=60).raise_for_status()
            assert held()
        finally:
            for frontend in frontends:
                frontend.resume()
        assert client.getresponse().status == 200
        wait_until(lambda: not held())


def test_a_killed_worker_and_a_killed_frontend_are_replaced(server):
    (worker,), frontend = children(server, "bootstrap.py"), children(server, "frontend_processes")[0]
    worker.kill()
    frontend.kill()
    server.wait_for_log("has taken over")
    wait_until(lambda: set(children(server, "bootstrap.py")) - {worker})
    for protocol in PROTOCOLS:
        echo(server, protocol, "worker", 2, 100_000)


def test_tls_works_and_a_worker_ends_with_a_killed_server(tmp_path):
    write_model(tmp_path / "models", "worker", TENSORS, {"1/model.py": ECHO})
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    flags = ("--http-use-ssl=true", f"--http-server-cert={pem}", f"--http-server-key={pem}")
    with ServerProcess(tmp_path / "models", *flags, env=LIKE_MACOS) as server:
        url = f"https://{server.http}/v2/models/worker/generate"
        assert httpx.post(url, json={"x": [1, 2]}, verify=trust, timeout=60).json()["y"] == [1, 2]
        (worker,) = children(server)
        server.stop(signal.SIGKILL)
    wait_until(lambda: has_ended(worker))


def test_memory_and_cores_are_still_counted():
    code = """
import os
from despina.backend.cores import usable_cores
from despina.builtin.on_demand.budget import _memory_of as memory_of
from despina.base.cgroups import usable_memory
print(usable_cores(), usable_memory(), memory_of([os.getpid()]))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | LIKE_MACOS)
    cores, machine, process = map(int, printed.split())
    assert cores == os.cpu_count()
    assert machine == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 10 << 20 < process < 1 << 30
