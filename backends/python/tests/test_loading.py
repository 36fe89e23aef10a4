"""Imports, script backends, readiness, logs and debugging, in both kinds of hosting."""

import json
import sys

import pytest
from support.python_models import (
    PRELUDE,
    PUPPET,
    TENSORS,
    floats,
    get,
    infer,
    outputs,
    post,
    source,
    state,
    tell,
    write_puppet,
)

from despina.testing import ServerProcess, write_model

IMPORTS = """
import importlib, utils, tools.text
from . import relative
from tools import text
from shared import NAME
"""
READY = """
ready = True

async def is_ready(self):
    return self.ready

def execute(self, requests):
    self.ready = [False, True, "yes"][int(values(requests[0])[0])]
    return [answer()]
"""


def modules(name):
    files = ("1/utils.py", "1/relative.py", "1/late.py", "1/tools/inner.py", "shared.py")
    return dict.fromkeys(files, f"NAME = {name!r}") | {"1/tools/text.py": "import utils\nfrom .inner import NAME"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("one", "two"):
        write_puppet(root, name, at_import=IMPORTS, files=modules(name))
    write_model(root, "ready", f'backend: "python" {TENSORS}', {"1/model.py": source(READY)})
    write_model(root, "scripted", f'backend: "puppet" {TENSORS}', {})
    return root


@pytest.fixture(scope="module", params=["process", "thread"])
def hosting(request):
    return request.param


@pytest.fixture(scope="module")
def server(hosting, repository, tmp_path_factory):
    backends = tmp_path_factory.mktemp("backends")
    write_model(backends, "puppet", None, {"model.py": PRELUDE + PUPPET})
    loads = (f"--load-model={name}" for name in ("one", "two", "ready", "scripted"))
    flags = (f"--hosting={hosting}", f"--backend-directory={backends}", "--model-control-mode=explicit", *loads)
    with ServerProcess(repository, *flags, "--log-format=JSON") as server:
        yield server


def records(server, message):
    server.wait_for_log(message)
    return [json.loads(line) for line in server.log.splitlines() if message in line]


@pytest.mark.parametrize("name", ["one", "two"])
def test_modules_of_the_same_name_do_not_collide(server, name):
    modules = "utils, relative, text, tools.text.utils, importlib.import_module('late')"
    assert tell(server, name, f"told = [NAME, *(module.NAME for module in ({modules}))]") == [name] * 6


def test_a_model_can_pickle_its_own_classes_and_use_a_process_pool(server, repository, hosting):
    helper = (
        "import dataclasses\n@dataclasses.dataclass\nclass Point:\n    x: int\ndef square(p): return Point(p.x ** 2)"
    )
    write_puppet(repository, "pooled", at_import="import helper", files={"1/helper.py": helper})
    assert post(server, "repository/models/pooled/load").status_code == 200
    assert tell(server, "pooled", "import pickle; told = pickle.loads(pickle.dumps(helper.Point(3))).x") == 3
    for method in ("fork", "spawn") if hosting == "process" else ():
        code = f"import multiprocessing as m\nwith m.get_context({method!r}).Pool(1) as pool:\n"
        assert tell(server, "pooled", code + "    told = pool.apply(helper.square, [helper.Point(3)]).x") == 9


def test_a_reload_sees_an_edited_sibling(server, repository):
    for value in (1, 2):
        write_puppet(repository, "edited", at_import="import helper", files={"1/helper.py": f"VALUE = {value}"})
        assert post(server, "repository/models/edited/load").status_code == 200
        assert tell(server, "edited", "told = helper.VALUE") == value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_a_file_from_a_windows_editor_runs(server, repository, encoding):
    text = "# coding: latin-1\n" * (encoding == "latin-1") + PRELUDE + PUPPET + "WORD = 'café'"
    write_puppet(repository, encoding, files={"1/model.py": text.replace("\n", "\r\n").encode(encoding)})
    assert post(server, f"repository/models/{encoding}/load").status_code == 200
    assert tell(server, encoding, "told = WORD") == "café"


def test_a_script_in_the_backend_directory_serves_a_model(server, repository):
    name, folder = tell(server, "scripted", "told = [self.name, pb.get_model_dir()]")
    assert name == "scripted" and folder.endswith(f"{repository}/scripted/1")


def test_is_ready_decides_the_probe(server):
    for choice, ready in ((0, False), (1, True), (2, False), (1, True)):
        outputs(infer(server, "ready", [choice]))
        assert get(server, "models/ready/ready").is_success == ready
        assert (state(server, "ready")[0] == "READY") == ready
    server.wait_for_log("is_ready must return a bool, not str")


def test_a_traceback_has_only_the_lines_of_the_model(server, repository):
    file = repository / "one/1/model.py"
    line = next(number for number, text in enumerate(file.read_text().splitlines(), 1) if "exec(parameters" in text)
    error = infer(server, "one", one="pb.Tensor('', x)").json()["error"]
    ran = tell(server, "one", "told = __file__")
    assert ran.endswith(str(file))
    assert f"cannot be an empty string.\n\nAt:\n  <string>(1): <module>\n  {ran}({line}): run\n" in error
    (logged,) = records(server, "cannot be an empty string")
    assert f"line {line}, in run" in json.dumps(logged)
    assert "despina_python/" not in error + json.dumps(logged)


def test_a_log_record_names_the_request(server):
    post(
        server, "models/one/infer", id="r-17", inputs=[floats(1)], parameters={"one": "pb.Logger.log_warn('100% mine')"}
    )
    infer(server, "one", one="pb.Logger.log_warn('nobody')")
    assert [record["request_id"] for record in records(server, "100% mine")] == ["r-17"]
    assert not records(server, "nobody")[0].get("request_id")


def test_a_running_model_follows_the_log_level(server):
    infer(server, "one", one="pb.Logger.log_verbose('too early')")
    assert post(server, "logging", log_verbose_level=1).status_code == 200
    infer(server, "one", one="pb.Logger.log_verbose('in detail')")
    post(server, "logging", log_verbose_level=0)
    server.wait_for_log('"in detail"')
    assert '"too early"' not in server.log


def test_a_worker_has_no_command_line_arguments(server, hosting):
    assert (tell(server, "one", "import sys; told = sys.argv[1:]") == []) == (hosting == "process")


def test_breakpoint_in_a_worker_says_what_to_do(server, hosting):
    code = "import sys; told = sys.breakpointhook is sys.__breakpointhook__"
    if hosting == "thread":
        assert tell(server, "one", code)
    else:
        assert "start the server with --hosting=thread" in infer(server, "one", one="breakpoint()").json()["error"]


def test_breakpoint_in_a_thread_opens_the_debugger(tmp_path):
    body = "def execute(self, requests):\n    y = values(requests[0]) + 1\n    breakpoint()\n    return [answer(Y=y)]"
    write_model(tmp_path / "models", "m", f'backend: "python" {TENSORS}', {"1/model.py": source(body)})
    (tmp_path / "typed").write_text("p y\n!y *= 10\ncontinue\n")
    command = ("sh", "-c", f'exec "$@" < {tmp_path}/typed', "sh", sys.executable, "-m", "despina")
    with ServerProcess(tmp_path / "models", "--hosting=thread", command=command) as server:
        assert outputs(infer(server, "m", [4])) == {"Y": [50]}
        server.wait_for_log("(Pdb) array([5.]")
