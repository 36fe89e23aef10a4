"""`despina build-c-api`, and programs that use what it builds."""

import os
import queue
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

import numpy as np
import pytest
from support import embedded_models
from support.triton import wait_until

from benchmarks import perf_analyzer
from benchmarks.embedding import programs
from despina.cli import main
from despina.plugins.gateway import Request
from despina_embed.c_api import delivery
from despina_embed.c_api.options import OptionsBuilder
from despina_embed.c_api.server import HostedServer

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[2] / "examples"


@pytest.fixture(scope="module")
def c_api(tmp_path_factory):
    return programs.build_c_api(tmp_path_factory.mktemp("c") / "a földer")


def exported(library):
    return set(re.findall(r" T (\w+)", programs.checked(["nm", "--dynamic", "--defined-only", library])))


def test_the_example_runs_with_no_variables(c_api):
    program = programs.compile_c(EXAMPLES / "embedding/infer.c", c_api)
    assert programs.checked(["env", "-i", program, EXAMPLES / "models"]) == "68 212\n"


def test_one_program_sees_the_same_on_triton(c_api, repository, tmp_path):
    embedded_models.write_double(tmp_path / "second", "folder", ' name: "folder"')
    backends, on_triton = programs.on_triton(tmp_path / "triton")
    command = [programs.compile_c(HERE / "tour.c", c_api), repository, tmp_path / "second", backends, tmp_path / "held"]
    assert f"{c_api}/lib/" in programs.checked(["ldd", command[0]])
    assert f"{tmp_path}/triton/" in programs.checked(["ldd", command[0]], **on_triton)
    ours = programs.checked(command).splitlines()
    assert ours == programs.checked(command, **on_triton).splitlines()
    assert any("y FP32 [3] of rank 1 in CPU_PINNED, tag y: 2 4 6, label one" in line for line in ours)
    assert exported(c_api / "lib/libtritonserver.so") == {
        name for name in exported(tmp_path / "triton/libtritonserver.so") if name.startswith("TRITONSERVER_")
    }


def test_threads_callbacks_restarts_and_an_exit_with_requests_in_flight(c_api, repository, tmp_path):
    program = programs.compile_c(HERE / "hazards.c", c_api)
    variables = os.environ | {"DESPINA_CACHE": str(tmp_path / "cache"), "LC_ALL": "C.UTF-8"}
    # The pipes close only once the workers have ended too.
    result = subprocess.run(
        [program, repository], cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=300
    )
    assert (result.returncode, result.stdout) == (0, "exiting\n"), result.stderr
    assert "Traceback" not in result.stderr and not list((tmp_path / "cache").rglob("model.*"))


def test_null_arguments_and_the_functions_that_are_left_out(c_api):
    """The caller is a Python program, whose interpreter the library then shares."""
    library = c_api / "lib/libtritonserver.so"
    header = (c_api / "include/triton/core/tritonserver.h").read_text()
    declared = dict(re.findall(r"^(?!typedef)(?=\S+.* (TRITONSERVER_\w+)\()(\S+)", header, re.MULTILINE))
    program = """
import ctypes, sys
library = ctypes.CDLL(sys.argv[1])
library.TRITONSERVER_ErrorMessage.restype = ctypes.c_char_p
for name, returns_error in zip(sys.argv[2::2], sys.argv[3::2]):
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * 11)((name, library))
    error = ctypes.c_void_p(function(*[None] * 11))
    if returns_error and error:
        print(name, library.TRITONSERVER_ErrorCode(error), library.TRITONSERVER_ErrorMessage(error).decode())
"""
    left_out = {name for name in exported(library) - declared.keys() if not re.search("Trace.*String|IsEnabled", name)}
    failing = {name for name, kind in declared.items() if kind == "TRITONSERVER_Error*"} - {"TRITONSERVER_ErrorNew"}
    arguments = [word for name in exported(library) for word in (name, "yes" if name in failing | left_out else "")]
    lines = programs.checked([sys.executable, "-c", program, library, *arguments]).splitlines()
    assert len(left_out) > 40 and {f"{name} 5 {name} is not supported by Despina" for name in left_out} <= set(lines)
    # Deleting null is no fault, as with free().
    refusing = {name for name in failing if not name.endswith("Delete")}
    assert len(refusing) > 80 and {line.split()[0] for line in lines if line.split()[1] == "3"} == refusing


@pytest.mark.parametrize(
    ("model", "flags"),
    [("onnx", []), ("double", ["--shape=x:4", "--shape=text:1"]), ("count", ["--async", "--streaming"])],
)
def test_perf_analyzer_measures_a_model(c_api, repository, tmp_path, model, flags):
    shutil.copytree(repository / model, tmp_path / "models" / model)
    if model == "count":
        (tmp_path / "data.json").write_text('{"data": [{"count": [3]}]}')
        flags = [*flags, f"--input-data={tmp_path}/data.json"]
    places = [f"--triton-server-directory={c_api}", f"--model-repository={tmp_path}/models"]
    command = [perf_analyzer.install(), "-m", model, "--service-kind=triton_c_api", *places, *flags]
    printed = programs.checked([*command, "--request-count=100", "--concurrency-range=4"])
    assert "Request count: 100" in printed and re.search(r"Successful request count: [1-9]", printed), printed


def test_requests_leave_memory_flat(c_api, tmp_path):
    program = programs.compile_c(programs.HERE / "load.c", c_api)
    with programs.loader([program, *embedded_models.load_arguments(tmp_path)]) as load:
        before, after = load(20_000, 300), load(40_000, 300)
    # Less than a request's own record, or a response's, for each.
    assert after.requests == 40_000 and after.resident_bytes - before.resident_bytes < 100 * after.requests


def test_idle_threads_for_callbacks_end_and_lose_nothing(repository, monkeypatch):
    monkeypatch.setattr(delivery, "IDLE_SECONDS", 0.0001)
    options, delivered = OptionsBuilder(), queue.SimpleQueue()
    for setter, value in ("ModelRepositoryPath", str(repository)), ("ModelControlMode", 2), ("StartupModel", "onnx"):
        options.set(setter, (value,))
    with HostedServer(options, delivered.put) as server:
        for ticket in range(200):
            server.start_request(ticket, b"%d" % ticket, Request("onnx", "", {"x": np.ones((1, 4), np.float32)}))
            assert delivered.get(timeout=60)[0][:2] == (b"%d" % ticket, True)
        wait_until(lambda: not any(isinstance(each, delivery.CallbackThread) for each in threading.enumerate()))


def test_the_command_says_what_to_install(tmp_path, monkeypatch, capsys):
    def complaint():
        assert main(["build-c-api", str(tmp_path / "file/c")]) == 1
        return capsys.readouterr().err

    (tmp_path / "file").touch()
    assert "cannot write" in complaint()
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert "has no headers" in complaint()
    monkeypatch.setitem(sysconfig.get_config_vars(), "LIBDIR", str(tmp_path))
    assert "apt install libpython3" in complaint()
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "apt install gcc" in complaint()
