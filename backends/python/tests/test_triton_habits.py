"""What models that were written for Triton rely on, in both kinds of hosting."""

import contextlib
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
from support.python_models import DECOUPLED, infer, post, source, stream, tell, write_puppet
from support.reshapes import MISMATCH, RESHAPES, RETURN_SHAPE, SHAPES, returned_shape
from support.triton import wait_until

from despina import Error
from despina.testing import ServerProcess, write_model
from despina_python.testing import LocalModel

RELAY = """
async def execute(self, requests):
    (request,) = requests
    inner = call("gathering", values(request))
    for response in await inner.async_exec(decoupled=True):
        if response.output_tensors():
            request.get_response_sender().send(response, flags=1)
"""
# It answers nobody until four requests are waiting.
GATHERING = """
waiting = []

def execute(self, requests):
    self.waiting += requests
    if len(self.waiting) == 4:
        for request in self.waiting:
            request.get_response_sender().send(answer(Y=values(request)), flags=1)
"""
IN_WORKING_DIRECTORY = {
    "toolkit/__init__.py": "",
    "toolkit/text.py": "from toolkit.words import WORD",
    "toolkit/words.py": "WORD = 'shared'",
    "utils.py": "WORD = 'stray'",
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_puppet(root, "a", files={"1/utils.py": "WORD = 'own'"})
    write_puppet(root, "b")
    write_model(root, "reshaping", RESHAPES, {"1/model.py": source(RETURN_SHAPE)})
    write_model(root, "relay", f'backend: "python" {DECOUPLED}', {"1/model.py": source(RELAY)})
    write_model(root, "gathering", f'backend: "python" {DECOUPLED}', {"1/model.py": source(GATHERING)})
    write_puppet(root, "source", DECOUPLED)
    return root


@pytest.fixture(scope="module", params=["process", "thread"])
def server(request, repository, tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("work"), "here", None, IN_WORKING_DIRECTORY)
    # The installed command, since `python -m` would put the working directory on the import path itself.
    command = [str(Path(sys.executable).with_name("despina"))]
    flags = (f"--hosting={request.param}", "--model-control-mode=explicit", "--load-model=*")
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(folder):
            server = stack.enter_context(ServerProcess(repository, *flags, command=command))
        yield server


@pytest.mark.parametrize(("output", "shape", "expected"), [*SHAPES, ("ROW", [1, 1, 3], [1, 1, 3])])
def test_a_reshaped_output_reaches_the_client_in_its_dims(server, output, shape, expected):
    assert returned_shape(server, "reshaping", output, shape) == expected


def test_a_local_model_reshapes_as_the_server_does(repository):
    with LocalModel(repository / "reshaping") as model:
        inputs = {"X": np.float32([[0]])}
        assert model.infer(inputs, parameters={"output": "SCALAR", "shape": "[]"})["SCALAR"].shape == (1,)
        with pytest.raises(Error, match=MISMATCH):
            model.infer(inputs, parameters={"output": "SQUARE", "shape": "[4]"})


def test_a_package_in_the_working_directory_imports_and_hides_none_of_the_models_own(server):
    assert tell(server, "a", "import toolkit.text, utils; told = [toolkit.text.WORD, utils.WORD]") == ["shared", "own"]


def test_awaiting_a_stream_lets_other_requests_start(server):
    assert stream(server, "relay", [1], [2], [3], [4]) == [[[1]], [[2]], [[3]], [[4]]]


def test_a_stream_that_is_read_twice_raises(server):
    code = "responses = ask('source').exec(decoupled=True); list(responses); told = len(list(responses))"
    assert "keep list(responses)" in infer(server, "a", a=code, source="send([1]); finish()").json()["error"]


def test_masked_values_are_not_sent_as_numbers(server):
    code = "response = answer(Y=np.ma.masked_invalid(np.float32([1, {}])))".format
    assert infer(server, "a", a=code("2")).json()["outputs"][0]["data"] == [1, 2]
    assert "use array.filled" in infer(server, "a", a=code("np.nan")).json()["error"]


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
def test_on_generate_a_models_bug_is_500_and_its_refusal_400(server, route):
    bug = post(server, f"models/a/{route}", X=1, a="[][0]")
    assert bug.status_code == 500 and "IndexError" in bug.text
    refusal = "response = pb.InferenceResponse(error=pb.TritonError('no', pb.TritonError.INVALID_ARG))"
    assert post(server, f"models/a/{route}", X=1, a=refusal).status_code == 400


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"X": 1, "X": 2}', "input 'X'"),
        (b'{"X": 1, "\\u0058": 2}', "input 'X'"),
        ('{"X": NaN, "X": 2}'.encode("utf-16"), "input 'X'"),
        (b'{"X": 1, "parameters": {"X": 1}}', "input 'X'"),
        (b'{"X": 1, "id": "a", "id": "b"}', "key 'id'"),
        (b'{"X": 1, "parameters": {"k": 1, "k": 2}}', "key 'k'"),
        (b'{"X": 1, "k": 1, "parameters": {"k": 2}}', "key 'k'"),
    ],
)
def test_a_key_that_generate_gets_twice_is_refused(server, body, words):
    reply = httpx.post(f"http://{server.http}/v2/models/a/generate", content=body)
    assert reply.status_code == 400 and f"{words} already exists in request" in reply.json()["error"]


def test_generate_takes_an_input_from_its_parameters(server):
    assert post(server, "models/a/generate", note='"X": "X":', parameters={"X": 7}).json()["Y"] == 7


def test_a_family_name_has_one_kind_until_its_model_is_unloaded(server):
    declare = "pb.MetricFamily('answers', '', pb.MetricFamily.{})".format
    assert infer(server, "b", b=declare("GAUGE")).is_success
    assert infer(server, "a", a=declare("COUNTER")).status_code == 500
    error = infer(server, "b", b=declare("COUNTER")).json()["error"]
    assert "Error when creating MetricFamily: metric 'answers' already exists as a gauge" in error
    assert post(server, "repository/models/b/unload").is_success
    wait_until(lambda: infer(server, "a", a=declare("COUNTER")).is_success)


def test_finalize_can_read_the_models_own_metric(server, tmp_path):
    code = f"""
self.family = pb.MetricFamily("last", "", pb.MetricFamily.GAUGE)
self.last = self.family.Metric(labels={{}})
self.last.set(7)
self.finalize = lambda: note("{tmp_path}/final", self.last.value())
"""
    assert post(server, "repository/models/b/load").is_success
    assert infer(server, "b", b=code).is_success
    assert post(server, "repository/models/b/unload").is_success
    wait_until(lambda: (tmp_path / "final").exists() and (tmp_path / "final").read_text() == "7.0\n")


def test_a_series_counts_on_though_the_model_keeps_no_object(server):
    assert infer(server, "a", a="self.seen = pb.MetricFamily('seen', '', pb.MetricFamily.COUNTER)").is_success
    for _ in range(3):
        assert infer(server, "a", a="self.seen.Metric(labels={'of': 'x'}).increment(1)").is_success
    assert 'seen{of="x"} 3' in httpx.get(f"http://{server.metrics}/metrics").text
