"""`despina` as an operator starts it."""

import fcntl
import json
import os
import select
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest
from support import onnx_models

from despina import Error
from despina.cli import main
from despina.testing import ServerProcess, write_model

MODEL = onnx_models.add_sub([None, 4])


def despina(*arguments, **options):
    command = [sys.executable, "-m", "despina", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


@pytest.fixture
def repository(tmp_path):
    write_model(tmp_path, "adder", None, onnx_models.onnx_file(MODEL))
    return tmp_path


def adds(server, name):
    return httpx.post(
        f"http://{server.http}/v2/models/{name}/generate", json={"a": [1] * 4, "b": [2] * 4}, trust_env=False
    ).json()["sum"]


@pytest.mark.parametrize("path", ["adder", "adder/1/model.onnx"])
def test_a_folder_or_a_file_is_enough(repository, path):
    with ServerProcess(repository / path) as server:
        assert adds(server, "adder") == [3] * 4


def test_a_triton_launch_line_works_and_prints_one_table(repository):
    flags = ["--strict-model-config=false", "--log-verbose", "1", "--http-thread-count=8", "--id", "mine"]
    flags += ["--allow-sagemaker=false", "--model-control-mode=EXPLICIT", "--load-model", "adder", "--allow-grpc", "0"]
    with ServerProcess(repository, *flags) as server:
        assert adds(server, "adder") == [3] * 4
        assert httpx.get(f"http://{server.http}/v2", trust_env=False).json()["name"] == "mine"
        listening = [
            each.laddr.ip for each in psutil.Process(server.process.pid).net_connections() if each.status == "LISTEN"
        ]
    assert listening == ["127.0.0.1"] * 2
    assert "--http-thread-count has no effect" in server.log
    assert [line.split() for line in server.log.splitlines() if "READY" in line] == [["adder", "1", "READY"]]


def test_it_listens_on_loopback_unless_told_otherwise(repository, monkeypatch):
    from despina import Server

    def hosts(**options):
        with Server(repository, http_port=0, grpc_port=0, metrics_port=0, **options) as server:
            return [address.split(":")[0] for address in server.addresses.values()]

    monkeypatch.delenv("DESPINA_HOST", raising=False)
    assert hosts() == ["127.0.0.1"] * 3
    monkeypatch.setenv("DESPINA_HOST", "127.0.0.2")
    assert hosts(http_address="127.0.0.3") == ["127.0.0.3", "127.0.0.2", "127.0.0.3"]
    assert hosts(host="127.0.0.4") == ["127.0.0.4"] * 3


@pytest.mark.parametrize("wire", ["http", "grpc", "metrics"])
def test_a_port_in_use_is_one_sentence(repository, wire):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = despina(
            "serve",
            repository,
            "--host=127.0.0.1",
            "--http-port=0",
            "--grpc-port=0",
            "--metrics-port=0",
            f"--{wire}-port={port}",
        )
    assert result.returncode == 1
    assert (
        result.stderr
        == f"despina serve: 127.0.0.1:{port} is in use; stop what listens there, or choose another --{wire}-port\n"
    )


@pytest.mark.parametrize(
    ("files", "config", "words"),
    [
        ({"model.onnx": MODEL}, 'backend: "onnxruntime"', "version"),
        ({"1/adder.onnx": MODEL}, 'backend: "onnxruntime"', "adder.onnx"),
        ({"1/model.onnx": MODEL}, "\nmax_bach_size: 4", "config.pbtxt:2: unknown field 'max_bach_size'; did you mean"),
    ],
)
def test_a_faulty_model_is_explained_without_a_traceback(tmp_path, files, config, words):
    write_model(tmp_path, "adder", config, files)
    result = despina(
        "serve",
        "--model-repository",
        tmp_path,
        "--host=127.0.0.1",
        "--http-port=0",
        "--grpc-port=0",
        "--metrics-port=0",
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert words in result.stderr.splitlines()[-1]


def test_a_broken_plugin_costs_only_itself(repository, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "broken-1.0.dist-info").mkdir()
    (site / "broken-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    (site / "broken-1.0.dist-info/entry_points.txt").write_text(
        "[despina]\nraising = no_such_module\nlazy = lazy_plugin\n"
    )
    (site / "lazy_plugin.py").write_text(
        "from despina.plugins import *\n"
        "despina_backends = hookimpl(lambda: [BackendSpec('lazy', 'no_framework:Model')])\n"
        "despina_routes = hookimpl(lambda: [RoutesSpec('/lazy', 'no_framework:router')])\n"
        "despina_commands = hookimpl(lambda: [CommandSpec('count', 'builtins:len')])\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(site))
        listing = despina("backends")
        assert despina("count", "a", "b", "c").returncode == 3
        with ServerProcess(repository) as server:
            assert adds(server, "adder") == [3] * 4
    rows = {line.split()[0]: line for line in listing.stdout.splitlines()}
    assert listing.returncode == 1 and rows["onnxruntime"].endswith("ok")
    assert "No module named 'no_framework'" in rows["lazy"] and "No module named 'no_such_module'" in rows["raising"]
    assert "under /lazy are not served" in server.log


def test_help_and_unknown_commands():
    assert "--http-max-input-size=N" in despina("serve", "--help").stdout
    assert "did you mean 'serve'?" in despina("server").stderr
    assert "nothing to serve" in despina("serve").stderr


@pytest.mark.parametrize("arguments", [["--help"], ["serve", "--help"]])
def test_a_reader_that_leaves_early_causes_no_traceback(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        command = [sys.executable, "-m", "despina", *arguments]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, timeout=300)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_slow_reader_gets_the_whole_report_from_an_unbuffered_python(tmp_path):
    names = [f"model{number}" for number in range(10)]
    for name in names:
        write_model(tmp_path, name, None, onnx_models.onnx_file(MODEL))
    reading, writing = os.pipe()
    capacity = fcntl.fcntl(reading, fcntl.F_SETPIPE_SZ, 4096)
    command = [sys.executable, "-u", "-m", "despina", "check", str(tmp_path), "--json"]
    with subprocess.Popen(command, stdout=writing) as process, os.fdopen(reading) as pipe:
        os.close(writing)
        select.select([pipe], [], [], 300)
        # Ctrl-Z and `fg` interrupt the write that waits for room.
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        process.send_signal(signal.SIGCONT)
        report = pipe.read()
    assert [model["name"] for model in json.loads(report)["models"]] == names
    assert len(report) > capacity


def test_an_error_cannot_steer_the_terminal(monkeypatch, capsys):
    def fail(arguments):
        raise Error("é\x1b[2J\r\nnext")

    monkeypatch.setattr("despina.cli.backends.main", fail)
    assert main(["backends"]) == 1
    assert capsys.readouterr().err == "despina backends: é\\x1b[2J\\r\nnext\n"
