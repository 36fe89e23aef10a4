"""The effects of the flags that no other test observes. Most servers here run in this process, from a command line."""

import json
import os
import re
import socket

import httpx
import numpy as np
import pytest
from support import onnx_models
from support.gpu_doubles.fixtures import on
from support.python_models import TENSORS, source
from support.triton import wait_until

from despina import Error, Server
from despina.cli.flags import parse
from despina.testing import write_model

X = {"X": np.float32([1])}
PORTS = ("--http-port=0", "--grpc-port=0", "--metrics-port=0")


def start(*arguments):
    line = parse(list(map(str, arguments)))
    return Server(*line.paths, **line.values)


def write(repository, name="one", execute="pass", initialize="pass", config=""):
    body = f"""
    def initialize(self, args):
        {initialize}

    def execute(self, requests):
        {execute}
        return [answer(Y=np.int64([os.getpid(), time.monotonic_ns()]))]
    """
    write_model(repository, name, f'backend: "python" {TENSORS} {config}', {"1/model.py": source(body)})
    return repository


def metrics(server):
    return httpx.get(f"http://{server.addresses['metrics']}/metrics", trust_env=False, timeout=60).text


@pytest.mark.parametrize(
    ("flag", "changed"),
    [
        ("--host=127.0.0.2", {"http": 2, "grpc": 2, "metrics": 2}),
        ("--http-address=127.0.0.2", {"http": 2, "metrics": 2}),
        ("--grpc-address=127.0.0.2", {"grpc": 2}),
        ("--metrics-address=127.0.0.2", {"metrics": 2}),
        ("--allow-http=false", {"http": None}),
        ("--allow-grpc=false", {"grpc": None}),
        ("--allow-metrics=false", {"metrics": None}),
    ],
)
def test_each_port_has_its_address_and_its_switch(tmp_path, flag, changed):
    with start(f"--model-repository={tmp_path}", "--host=127.0.0.1", *PORTS, flag) as server:
        reached = dict.fromkeys(("http", "grpc", "metrics"))
        for wire, address in server.addresses.items():
            with socket.create_connection(address.split(":"), 60) as connection:
                reached[wire] = int(connection.getpeername()[0].removeprefix("127.0.0."))
    assert reached == dict.fromkeys(reached, 1) | changed


@pytest.mark.parametrize(
    ("wire", "reuse", "transport"),
    [
        ("http", "--reuse-http-port=1", "direct"),
        ("grpc", "--reuse-grpc-port=1", "direct"),
        ("grpc", "--reuse-grpc-port=1", "grpcio"),
    ],
)
def test_a_port_can_be_shared(tmp_path, wire, reuse, transport):
    flags = (f"--model-repository={tmp_path}", "--host=127.0.0.1", f"--grpc-transport={transport}")
    with start(*flags, f"--{wire}-port=0", reuse) as first:
        same = f"--{wire}-port={first.addresses[wire].split(':')[1]}"
        with start(*flags, same, reuse) as second:
            assert second.addresses == first.addresses
        with pytest.raises(Error, match="is in use"):
            start(*flags, same).start()


@pytest.mark.parametrize(("flag", "ours"), [("--grpc-transport=direct", True), ("--grpc-transport=grpcio", False)])
def test_the_transport_is_the_one_that_was_chosen(tmp_path, flag, ours):
    with (
        start(f"--model-repository={tmp_path}", "--host=127.0.0.1", "--grpc-port=0", flag) as server,
        socket.create_connection(server.addresses["grpc"].split(":"), 60) as connection,
    ):
        connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 400") == ours


@pytest.mark.parametrize("flag", ["--disable-auto-complete-config", "--strict-model-config=true"])
def test_auto_complete_can_be_turned_off(tmp_path, flag):
    config = 'backend: "onnxruntime" output { name: "sum" data_type: TYPE_FP32 dims: [-1, 4] }'
    config += "".join(f' input {{ name: "{name}" data_type: TYPE_FP32 dims: [-1, 4] }}' for name in "ab")
    write_model(tmp_path, "adder", config, onnx_models.onnx_file(onnx_models.add_sub([None, 4])))
    write_model(tmp_path, "bare", None, onnx_models.onnx_file(onnx_models.add_sub([None, 4])))
    for flags, loaded in (((), ["adder", "bare"]), ((flag,), ["adder"])):
        with start(tmp_path, "--exit-on-error=false", *flags) as server:
            assert [row["name"] for row in server.index(ready=True)] == loaded


@pytest.mark.parametrize(
    ("flag", "levels"),
    [
        ("--log-info=false", "warn error"),
        ("--log-warning=false", "info error"),
        ("--log-error=false", "info warn"),
        ("--log-verbose=1", "verbose info warn error"),
    ],
)
def test_each_level_of_the_log_has_a_flag(tmp_path, flag, levels):
    code = "[getattr(pb.Logger, 'log_' + n)('level ' + n) for n in ('verbose', 'info', 'warn', 'error')]"
    log = tmp_path / "log"
    with start(write(tmp_path / "models", execute=code), "--hosting=thread", f"--log-file={log}", flag) as server:
        server.infer("one", X)
    assert re.findall(r"level (\w+)", log.read_text()) == levels.split()


def test_hosting_chooses_the_process(tmp_path):
    write(write(tmp_path, "one"), "two")
    with start(tmp_path, "--hosting=thread", "--hosting=two=process") as server:
        assert [server.infer(name, X)["Y"][0] == os.getpid() for name in ("one", "two")] == [True, False]


def test_a_deadline_kills_a_worker_of_any_model(tmp_path):
    with (
        start(write(tmp_path, execute="time.sleep(600)"), "--execution-deadline-ms=50") as server,
        pytest.raises(Error, match="deadline"),
    ):
        server.infer("one", X)


@pytest.mark.parametrize("count", [1, 2])
def test_only_so_many_models_load_at_once(tmp_path, count):
    """Each load waits for company: for ever if that can come, and else long enough to show that it does not."""
    wait = f"[time.sleep(0.01) for _ in range({30 if count == 1 else 6000}) if os.path.getsize(file.name) < 2]"
    note = f"file = open({str(tmp_path / 'loads')!r}, 'ab', 0); file.write(b'('); {wait}; file.write(b')')"
    for name in "ab":
        write(tmp_path / "models", name, initialize=note)
    with start(tmp_path / "models", "--hosting=thread", f"--model-load-thread-count={count}"):
        assert (tmp_path / "loads").read_text() == ("()()" if count == 1 else "(())")


def test_a_reading_of_the_machine_is_reused(tmp_path):
    def memory(server):
        return next(line for line in metrics(server).splitlines() if line.startswith("nv_cpu_memory_used_bytes"))

    flags = (f"--model-repository={tmp_path}", "--host=127.0.0.1", "--metrics-port=0")
    with start(*flags, "--metrics-interval-ms=1") as often, start(*flags, "--metrics-interval-ms=9000000") as seldom:
        kept, seen, ballast = memory(seldom), set(), []

        def changed_thrice():
            ballast.append(np.ones(1 << 17))
            seen.add(memory(often))
            return len(seen) > 3

        wait_until(changed_thrice)
        assert memory(seldom) == kept


@pytest.mark.parametrize(("flag", "shown"), [("--allow-gpu-metrics=true", True), ("--allow-gpu-metrics=false", False)])
def test_gpu_metrics_can_be_turned_off(tmp_path, flag, shown):
    with on("doubles"), start(f"--model-repository={tmp_path}", "--host=127.0.0.1", "--metrics-port=0", flag) as server:
        assert ("nv_gpu_utilization{" in metrics(server)) == shown


def test_the_older_spellings_work(tmp_path):
    models, traces = write(tmp_path / "models", config="response_cache { enable: true }"), tmp_path / "traces"
    tracing = (f"--trace-file={traces}", "--trace-level=TIMESTAMPS", "--trace-rate=1", "--trace-count=2")
    with start(f"--model-store={models}", "--response-cache-byte-size=100000", "--hosting=thread", *tracing) as server:
        assert len({server.infer("one", X)["Y"][1] for _ in range(4)}) == 1
    records = [record for file in tmp_path.glob("traces*") for record in json.loads(file.read_text())]
    assert len({record["id"] for record in records}) == 2
