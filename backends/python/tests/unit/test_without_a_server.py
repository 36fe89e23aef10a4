"""`LocalModel`, and the parts of the API that need no server."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import triton_python_backend_utils as pb
from support.python_models import DECOUPLED, TENSORS, source, write_puppet

from despina import Error
from despina.testing import write_model
from despina_python.testing import LocalModel

X = {"X": np.float32([1, 2])}


def local(tmp_path, config=TENSORS, **options):
    return LocalModel(write_puppet(tmp_path, "m", config), **options)


def test_a_request_is_answered(tmp_path):
    with local(tmp_path) as model:
        response = model.infer(X, parameters={"m": "x *= 2; z = x"}, outputs=["Y"])
        assert {name: array.tolist() for name, array in response.outputs.items()} == {"Y": [2, 4]}
        assert model.instance.name == "m"
    assert X["X"].tolist() == [1, 2]


def test_a_batch_is_one_call_of_execute(tmp_path):
    with local(tmp_path) as model:
        calls = model.batch([X, X, X], parameters={"m": "y = [batch]"})
        assert [call.result()["Y"].tolist() for call in calls] == [[3]] * 3


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X["X"]}, "unexpected inference input 'x'; did you mean 'X'"),
        ({}, "input 'X' is missing"),
        ({"X": np.ones(2)}, "input 'X' is FP64 but needs FP32"),
        ({"X": np.float32([[1]])}, r"input 'X' has shape \[1, 1\] but needs \[-1\]"),
    ],
)
def test_what_the_server_would_refuse_is_refused(tmp_path, inputs, message):
    with local(tmp_path) as model, pytest.raises(Error, match=message):
        model.infer(inputs)


def test_an_exception_names_the_line(tmp_path):
    with local(tmp_path) as model, pytest.raises(Error, match=r"(?s)ZeroDivisionError.*m/1/model.py\(\d+\): run"):
        model.infer(X, parameters={"m": "1 / 0"})


def test_other_models_are_functions(tmp_path):
    models = {"double": lambda inputs: {"Y": 2 * inputs["X"]}, "count": lambda _: ({"Y": [n]} for n in range(3))}
    with local(tmp_path, models=models) as model:
        assert model.infer(X, parameters={"m": "response = ask('double', x).exec()"})["Y"].tolist() == [2, 4]
        code = "y = [len(list(ask('count').exec(decoupled=True)))]"
        assert model.infer(X, parameters={"m": code})["Y"].tolist() == [4]
        with pytest.raises(Error, match="'triple' is not among this test's `models`"):
            model.infer(X, parameters={"m": "response = ask('triple').exec()"})


def test_a_stream_can_be_read_and_cancelled(tmp_path):
    with local(tmp_path, DECOUPLED) as model:
        call = model.stream(X, parameters={"m": "send([1]); until(request.is_cancelled); send([2]); finish()"})
        responses = iter(call)
        assert next(responses)["Y"].tolist() == [1]
        call.cancel()
        assert [response["Y"].tolist() for response in responses] == [[2]]


def test_a_rescheduled_request_comes_again(tmp_path):
    code = (
        "self.n = getattr(self, 'n', 0) + 1; send([self.n]); finish() if self.n == 3 else request.set_release_flags(2)"
    )
    with local(tmp_path, DECOUPLED + "sequence_batching { iterative_sequence: true }") as model:
        assert [response["Y"][0] for response in model.stream(X, parameters={"m": code})] == [1, 2, 3]


def test_a_trace_can_be_read(tmp_path):
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    with local(tmp_path) as model:
        response = model.infer(X, trace=trace, parameters={"m": "told = json.loads(request.trace().get_context())"})
    assert response["Y"][0].decode() == f'{{"traceparent": "{trace}"}}'


def test_auto_complete_metrics_and_finalize_run(tmp_path, caplog):
    body = """
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "X", "data_type": "TYPE_FP32", "dims": [2], "reshape": {"shape": [1, 2]}})
        config.add_output({"name": "Y", "data_type": "TYPE_FP32", "dims": [-1, -1]})
        return config

    def initialize(self, args):
        self.calls = pb.MetricFamily("calls", "", pb.MetricFamily.COUNTER).Metric(labels={"of": "m"})

    async def execute(self, requests):
        self.calls.increment(2)
        return [answer(Y=values(requests[0]))]

    def finalize(self):
        pb.Logger.log_warn("goodbye")
    """
    with LocalModel(write_model(tmp_path, "m", None, {"1/model.py": source(body)})) as model:
        assert model.infer(X)["Y"].shape == (1, 2)
        assert model.metric("calls", of="m") == 2
    assert caplog.messages == ["goodbye"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.float16, torch.int64])
def test_dlpack_shares_memory_with_pytorch(dtype):
    original = torch.ones(2, 3, dtype=dtype)
    for given in (original, torch.utils.dlpack.to_dlpack(original)):
        tensor = pb.Tensor.from_dlpack("t", given)
        for back in (torch.from_dlpack(tensor), torch.from_dlpack(tensor.to_dlpack())):
            assert (back.dtype, back.shape, back.data_ptr()) == (dtype, original.shape, original.data_ptr())


def test_a_type_checker_finds_a_mistake_in_a_model(tmp_path):
    text = "import triton_python_backend_utils as pb\ndef f(t: pb.Tensor) -> str:\n    return t.is_cpu()"
    command = [sys.executable, "-m", "mypy", f"--cache-dir={tmp_path}", "--follow-imports=silent", "-c", text]
    assert 'got "bool", expected "str"' in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
