"""The routes and `despina score` on typed functions, whose backend fills in `properties.plain`."""

import json

import httpx
import jsonschema
import pytest

from despina.cli import main
from despina.testing import ServerProcess

APP = """
from collections.abc import Iterator

import despina


@despina.model
def shout(text: str, times: int = 1) -> dict[str, str]:
    return {"said": text.upper() * times}


@despina.model
def stamp(file: bytes, marks: dict[str, int] = {"a": 1}) -> bytes:
    return file + bytes(marks.values())


@despina.model
def count(to: int) -> Iterator[int]:
    yield from range(to)
    raise ValueError("no more")
"""


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    (path := tmp_path_factory.mktemp("functions") / "app.py").write_text(APP)
    return path


@pytest.fixture(scope="module")
def http(app):
    with (
        ServerProcess(app) as server,
        httpx.Client(base_url=f"http://{server.http}", timeout=60, trust_env=False) as client,
    ):
        yield client


def test_arguments_are_fields_and_the_result_is_the_answer(http):
    path = "/v2/models/shout/predict"
    as_curl = {"Content-Type": "application/x-www-form-urlencoded"}
    assert http.post(path, content='{"text": "hi", "times": 2}', headers=as_curl).json() == {"said": "HIHI"}
    rows = [{"text": "data:;base64,YQ=="}, {"text": "b", "times": 2}, {"text": "c", "times": None}]
    assert http.post(path, json=rows).json() == [{"said": "DATA:;BASE64,YQ=="}, {"said": "BB"}, {"said": "C"}]
    assert "'times'" in http.post(path, json={"text": "a", "times": "x"}).json()["error"]
    request = http.get("/openapi.json").json()["paths"][path]["post"]["requestBody"]["content"]["application/json"]
    jsonschema.validate(request["example"], request["schema"])


def test_files_and_documents(http):
    path = "/v2/models/stamp/predict"
    assert http.post(path, files={"file": b"\xff"}, data={"marks": '{"b": 2}'}).json().endswith(";base64,/wI=")
    assert http.post(path, json={"file": "data:,a", "marks": None}).json().endswith(";base64,YQE=")


def test_a_failure_in_a_stream_is_its_last_event(http):
    *events, failure, _ = http.post("/v2/models/count/predict", json={"to": 2}).text.split("\n\n")
    assert events == ["data: 0", "data: 1"]
    assert failure.startswith("event: error\ndata: ") and "no more" in failure


def test_score(app, tmp_path):
    (given := tmp_path / "in.csv").write_text("id,text,times\n007,a,2\n008,b,\n")
    assert main(["score", str(app), str(given), "-o", str(tmp_path / "out.jsonl"), "--name=shout"]) == 0
    rows = [list(json.loads(line).values()) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert rows == [["007", "a", "2", {"said": "AA"}, None], ["008", "b", "", {"said": "B"}, None]]
