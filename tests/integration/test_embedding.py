"""`despina.Server`: the engine inside another program."""

import asyncio
import logging
import queue
import shutil
import subprocess
import sys
import threading

import httpx
import numpy as np
import psutil
import pytest
from support import onnx_models
from support.protocol_models import write_repository

from despina import Code, Error, Server
from despina.plugins.gateway import Request
from despina.testing import write_model

A = np.arange(8, dtype=np.float32).reshape(2, 4)
FULL_BATCH = {"x": [[0], [1], [2], [3]]}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return write_repository(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def server(repository):
    with Server(repository, model_control_mode="explicit", load_model=["add_sub", "count"]) as running:
        yield running


def test_numpy_in_and_out_with_no_port(server):
    response = server.infer("add_sub", {"a": A, "b": A}, outputs="sum", version=1, id="mine")
    assert (list(response.outputs), response.version, response.id) == (["sum"], "1", "mine")
    np.testing.assert_array_equal(response["sum"], A * 2, strict=True)
    assert server.addresses == {}
    assert [response["number"].item() for response in server.stream("count", {"count": np.int32([50])})] == list(
        range(50)
    )


def test_errors_carry_their_codes(server):
    with pytest.raises(Error, match="data-type is 'FP64'") as caught:
        server.infer("add_sub", {"a": A, "b": A.astype(float)})
    assert caught.value.code is Code.INVALID_ARG
    with pytest.raises(Error, match="Unable to parse 'priority'"):
        server.infer("add_sub", {"a": A, "b": A}, priority=-1)


def test_model_control(server):
    server.load("int8")
    assert server.ready("int8") and server.metadata("int8")["inputs"][0]["datatype"] == "INT8"
    assert server.config("int8")["max_batch_size"] == 8 and server.statistics("int8")[0]["inference_count"] == 0
    server.unload("int8")
    assert "int8" not in [row["name"] for row in server.index(ready=True)]


def test_async_requests_share_batches_and_ports_can_be_opened(repository):
    async def main():
        async with Server(repository / "lookup", http_port=0, host="127.0.0.1") as server:
            responses = await asyncio.gather(*(server.infer_async("lookup", {"x": [[row]]}) for row in range(8)))
            async with httpx.AsyncClient(trust_env=False) as web:
                [statistics] = (await web.get(f"http://{server.addresses['http']}/v2/models/stats")).json()[
                    "model_stats"
                ]
        return [response["y"].item() for response in responses], statistics["execution_count"]

    assert asyncio.run(main()) == ([0, 2, 4, 6, 8, 10, 12, 14], 2)


def test_closing_finishes_requests_and_leaves_nothing(repository):
    def cycle():
        with Server(
            repository / "lookup", repository / "bytes", grpc_port=0, host="127.0.0.1", grpc_transport="direct"
        ) as server:
            waiting = server.submit("lookup", {"x": [[3]]})
        assert waiting.result()["y"].item() == 6
        with pytest.raises(Error, match="not running"):
            server.ready()
        process = psutil.Process()
        return len(process.children()), {thread.name for thread in threading.enumerate()} & {"lookup_0", "lookup_0_0"}

    before = len(psutil.Process().children())
    assert cycle() == cycle() == (before, set())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"http_prot": 0}, "did you mean 'http_port'"),
        ({"exit_on_error": "no"}, "takes true or false"),
        ({}, "failed to load 'broken'"),
    ],
)
def test_a_failed_start_raises(tmp_path, options, words):
    write_model(tmp_path, "broken", None, onnx_models.onnx_file(b"not a model"))
    with pytest.raises(Error, match=words):
        Server(tmp_path, **options).start()


def test_the_core_imports_no_framework(tmp_path):
    script = f"import despina, sys\nwith despina.Server({str(tmp_path)!r}): print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "despina.engine" in modules and not {"onnxruntime", "torch", "openvino", "numba", "fastapi"} & set(modules)


def test_ports_open_and_close_while_it_runs_and_keep_its_keys(repository, tmp_path):
    (keys := tmp_path / "keys").write_text("inference administration a-key-that-is-long-enough\n")
    allowed = {"Authorization": "Bearer a-key-that-is-long-enough"}
    with Server(repository / "lookup", api_key_file=keys, host="127.0.0.1") as server:
        with server.open_ports(http_port=0) as ports:
            url = f"http://{ports.addresses['http']}/v2/models/lookup"
            assert httpx.get(url, trust_env=False).status_code == 401
            assert httpx.get(url, headers=allowed, trust_env=False).json()["name"] == "lookup"
            with pytest.raises(Error, match="is in use"):
                server.open_ports(http_port=httpx.URL(url).port)
        with pytest.raises(httpx.ConnectError):
            httpx.get(url, trust_env=False)
        assert server.ready() and server.infer("lookup", FULL_BATCH)["y"].sum() == 12
        with pytest.raises(Error, match="name a port"):
            server.open_ports()
        left_open = server.open_ports(http_port=httpx.URL(url).port)
    with pytest.raises(httpx.ConnectError):
        httpx.get(url, trust_env=False)
    left_open.close()


def test_repositories_come_and_go_and_may_rename_their_models(server, repository, tmp_path):
    shutil.copytree(repository / "lookup", tmp_path / "more/lookup")
    with (tmp_path / "more/lookup/config.pbtxt").open("a") as config:
        config.write('\nname: "lookup"')
    server.register_repository(tmp_path / "more", {"lookup": "twice"})
    assert [row["name"] for row in server.index()].count("lookup") == 1
    server.load("twice")
    for path, names, code in [
        (tmp_path / "more", {}, Code.ALREADY_EXISTS),
        (tmp_path, {"more": "twice"}, Code.ALREADY_EXISTS),
        (tmp_path / "absent", {}, Code.INVALID_ARG),
        (tmp_path, {"../more": "other"}, Code.INVALID_ARG),
    ]:
        with pytest.raises(Error) as caught:
            server.register_repository(path, names)
        assert caught.value.code is code
    server.unregister_repository(tmp_path / "more")
    assert server.infer("twice", FULL_BATCH)["y"].sum() == 12
    server.unload("twice")
    with pytest.raises(Error, match="no repository has"):
        server.load("twice")


def test_a_poll_on_request_waits_for_its_loads(repository, tmp_path):
    with Server(model_repository=tmp_path, model_control_mode="poll", repository_poll_secs=0) as server:
        shutil.copytree(repository / "lookup", tmp_path / "lookup")
        assert not server.serves("lookup")
        server.poll()
        assert server.serves("lookup") and server.serves("lookup", 1) and not server.serves("lookup", 2)


def test_admit_raises_a_refusal_and_otherwise_calls_back(server):
    responses = queue.SimpleQueue()
    for request in (Request("absent", "", {}), Request("add_sub", "", {"a": A}), Request("count", "", {})):
        with pytest.raises(Error, match=request.model):
            server.admit(request, responses.put)
    server.admit(Request("add_sub", "", {"a": A, "b": A}), responses.put)
    np.testing.assert_array_equal(responses.get(timeout=60)["sum"], A * 2)


def test_the_servers_log_leaves_the_programs_own_alone(tmp_path):
    before = list(logging.root.handlers)
    with Server(model_repository=tmp_path, log_info=True):
        assert logging.root.handlers == before
