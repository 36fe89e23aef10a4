"""A file of functions under `--reload`, `add` and `check`, and in an environment of its own."""

import json
import subprocess
import sys
import threading
import time

import httpx
import pytest
from support.programs import conda_environment

from despina.testing import ServerProcess, write_model

APP = """\
import despina
from words.polite import GREETING


@despina.model
def greet(name: str) -> str:
    return f"{GREETING} {name}"
"""
SECOND = """

@despina.model
def answer() -> int:
    return 42
"""


@pytest.fixture
def app(tmp_path):
    (tmp_path / "words").mkdir()
    (tmp_path / "words/__init__.py").write_text("")
    (tmp_path / "words/polite.py").write_text("GREETING = 'hello'")
    (tmp_path / "service.py").write_text(APP)
    return tmp_path / "service.py"


def infer(server, model, /, post=httpx.post, **fields):
    inputs = [{"name": name, "datatype": "BYTES", "shape": [1], "data": [text]} for name, text in fields.items()]
    body = post(f"http://{server.http}/v2/models/{model}/infer", json={"inputs": inputs}).json()
    return body["outputs"][0]["data"][0] if "outputs" in body else body["error"]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def despina(*arguments):
    return subprocess.run([sys.executable, "-m", "despina", *map(str, arguments)], capture_output=True, text=True)


def test_reload_follows_each_edit_and_fails_no_request(app):
    answers, done = [], threading.Event()
    with ServerProcess(app, "--reload") as server, httpx.Client() as session:

        def keep_asking():
            while not done.wait(0.02):
                answers.append(infer(server, "greet", session.post, name="Ann"))

        thread = threading.Thread(target=keep_asking)
        thread.start()
        try:
            until(lambda: answers)
            app.with_name("words").joinpath("polite.py").write_text("GREETING = 'howdy'")
            until(lambda: answers[-1] == "howdy Ann")
            for text, complaint in (
                (APP + "def broken(:\n", "service.py:8: invalid syntax; its loaded models go on serving"),
                (APP + "\nx = (\n", "service.py:9: '(' was never closed"),
                (APP + "1 / 0\n", "service.py:8: ZeroDivisionError"),
                ("import despina\n", "no longer defines any model"),
            ):
                app.write_text(text)
                server.wait_for_log(complaint)
            app.write_text(APP.replace("{name}", "{name}!") + SECOND)
            until(lambda: answers[-1] == "howdy Ann!" and infer(server, "answer", session.post) == 42)
            app.write_text(APP.replace("{name}", "{name}?"))
            until(lambda: answers[-1] == "howdy Ann?" and infer(server, "answer", session.post) != 42)
        finally:
            done.set()
            thread.join()
    assert list(dict.fromkeys(answers)) == ["hello Ann", "howdy Ann", "howdy Ann!", "howdy Ann?"]


def test_add_stores_each_function_with_its_modules(app, tmp_path):
    models = tmp_path / "models"
    app.write_text(APP + SECOND)
    added = despina("add", app, "--model-repository", models)
    assert added.returncode == 0, added.stderr
    assert (models / "greet/config.pbtxt").read_text() == 'backend: "function"\n'
    app.write_text(APP.replace("name", "person") + SECOND)
    assert "Added greet, version 2" in despina("add", app, "--model-repository", models, "--name=greet").stdout
    app.with_name("words").rename(tmp_path / "gone")
    with ServerProcess(models) as server:
        assert (infer(server, "greet", person="Ann"), infer(server, "answer")) == ("hello Ann", 42)


LOOKING_UP = """\
import functools, os
import despina


@despina.model
def look_up() -> str:
    return open(f"{os.path.dirname(__file__)}/table.txt").read()


@functools.wraps(look_up)
def loudly():
    return look_up().upper()
"""


def test_add_takes_a_file_that_is_named_after_a_slash_and_a_wrapper_is_not_the_model(tmp_path):
    (tmp_path / "app.py").write_text(LOOKING_UP)
    (tmp_path / "table.txt").write_text("found")
    assert despina("add", tmp_path / "app.py", "--model-repository", tmp_path / "models").returncode == 0
    (tmp_path / "table.txt").unlink()
    with ServerProcess(tmp_path / "models") as server:
        assert infer(server, "look_up") == "found"


def test_add_does_not_take_a_projects_own_models_folder_for_the_repository(tmp_path):
    (tmp_path / "app.py").write_text(f"import despina{SECOND}")
    (tmp_path / "models").mkdir()
    (tmp_path / "models/layers.py").touch()
    added = despina("add", tmp_path, "--model-repository", tmp_path / "models")
    assert added.returncode == 1 and "models/layers.py" in added.stderr and "--model-repository" in added.stderr


def test_check_reports_each_function(app):
    app.write_text(APP + SECOND.replace("answer()", "answer(where: complex)"))
    checked = despina("check", app, "--json")
    answer, greet = json.loads(checked.stdout)["models"]
    assert checked.returncode == 1
    assert "argument 'where' of 'answer' cannot be served: JSON cannot hold a complex" in answer["faults"][0]
    assert (greet["backend"], greet["faults"], greet["warnings"]) == ("function", [], [])


def test_a_function_runs_on_python_3_10_with_only_numpy(tmp_path):
    environment = conda_environment("python=3.10", "numpy<2")
    config = f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{environment}" }} }}'
    source = """
import importlib.util, sys, despina

@despina.model
def where(text: str, times: int | None = 1) -> dict[str, str]:
    return {text: f"{sys.version_info[:2]} {importlib.util.find_spec('msgspec')}"}
"""
    write_model(tmp_path, "old", config, {"1/app.py": source})
    with ServerProcess(tmp_path) as server:
        assert json.loads(infer(server, "old", text="here")) == {"here": "(3, 10) None"}
