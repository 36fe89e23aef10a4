"""`model.py` modules."""

import io

import numpy as np
import pytest
import torch
from support.loader import floats, parameters, tensors
from support.torch_models import scripted

UNCOMPILED = parameters(TORCH_COMPILE_OPTIONAL_PARAMETERS='{"disable": true}')
# This backend of torch.compile traces the module but needs no C++ compiler.
TRACED = parameters(TORCH_COMPILE_OPTIONAL_PARAMETERS='{"backend": "eager"}')
X_TO_Y = 'backend: "pytorch"' + tensors("input", "x") + tensors("output", "y")
X = {"x": floats(1, 2)}


def module(body, arguments="x", top=""):
    source = f"import torch\n{top}\nclass Net(torch.nn.Module):\n    def forward(self, {arguments}):\n        {body}\n"
    return {"1/model.py": source}


@pytest.mark.parametrize("choice", ['backend: "pytorch" runtime: "model.py"', ""])
def test_the_first_class_loads_the_state_dict(loader, choice):
    source = """
import torch
from torch.nn import Flatten
class Block(torch.nn.Module):
    def __init__(self, size): ...
class Zoo(torch.nn.Module): ...
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2))
        self.drop = torch.nn.Dropout(1.0)
    def forward(self, x):
        return self.drop(x * self.weight)
"""
    weights = io.BytesIO()
    torch.save({"weight": torch.tensor([3.0, 4.0])}, weights)
    config = choice + tensors("input", "INPUT0") + tensors("output", "OUTPUT0") + UNCOMPILED
    name = loader.load({"1/model.py": source, "1/model.pt": weights.getvalue()}, config)
    assert loader.infer(name, {"INPUT0": floats(1, 2)})["OUTPUT0"].tolist() == [3, 8]


def test_without_the_file_that_runtime_loads_torchscript(loader):
    name = loader.load(scripted(torch.nn.ReLU()), 'runtime: "model.py"' + X_TO_Y)
    assert loader.infer(name, {"x": floats(-1, 2)})["y"].tolist() == [0, 2]


@pytest.mark.parametrize(("options", "compiled"), [(TRACED, 1), (UNCOMPILED, 0)])
def test_torch_compile(loader, options, compiled):
    name = loader.load(module("return x * int(torch.compiler.is_compiling())"), X_TO_Y + options)
    assert loader.infer(name, X)["y"].tolist() == [compiled, 2 * compiled]


def test_a_failed_compilation_costs_only_speed(loader):
    options = parameters(TORCH_COMPILE_OPTIONAL_PARAMETERS='{"backend": "eager", "fullgraph": true}')
    name = loader.load(module("torch._dynamo.graph_break(); return x + 1"), X_TO_Y + options)
    assert loader.infer(name, X)["y"].tolist() == [2, 3]
    assert "the model runs uncompiled" in loader.server.log


def test_bad_input_does_not_end_compilation(loader):
    config = 'backend: "pytorch"' + tensors("input", "x", dims=[-1]) + tensors("output", "y") + TRACED
    name = loader.load(module("return x + torch.ones(2) * int(torch.compiler.is_compiling())"), config)
    assert loader.failure(name, {"x": floats(1, 2, 3)})[0] == 400
    assert loader.infer(name, X)["y"].tolist() == [2, 3]


def test_each_model_imports_its_own_neighbours(loader):
    files = module("return helper.scale(x) + near.SHIFT", top="import helper\nfrom . import near")
    names = {}
    for times in (2, 3):
        helper = f"TIMES = {times}\ndef scale(x):\n    return x * TIMES"
        names[times] = loader.load(files | {"1/helper.py": helper, "1/near.py": "SHIFT = 10"}, X_TO_Y + TRACED)
    for times, name in names.items():
        assert loader.infer(name, X)["y"].tolist() == [10 + times, 10 + 2 * times]
        assert not list((loader.repository / name).rglob("*.pyc"))


@pytest.mark.parametrize(
    ("arguments", "body"),
    [
        ("*given", "given[0] - given[1]"),
        ("**given", "given['a'] - given['b']"),
        ("a, *, b, c=0", "a - b + c"),
        ("given: dict[str, torch.Tensor]", "given['a'] - given['b']"),
        ("b, a", "a - b"),
    ],
)
def test_signatures(loader, arguments, body):
    config = 'backend: "pytorch"' + tensors("input", "a", "b") + tensors("output", "y") + UNCOMPILED
    name = loader.load(module(f"return {body}", arguments), config)
    assert loader.infer(name, {"a": floats(5, 7), "b": floats(1, 2)})["y"].tolist() == [4, 5]


def test_strings_and_plain_results(loader):
    config = (
        'backend: "pytorch" max_batch_size: 2'
        + tensors("input", "x", datatype="STRING", dims=[1])
        + tensors("output", "upper", datatype="STRING", dims=[1])
        + tensors("output", "length", datatype="INT32", dims=[1])
    )
    files = module("return {'length': [len(s) for s in x], 'upper': [s.upper() for s in x]}")
    answer = loader.infer(loader.load(files, config + UNCOMPILED), {"x": np.array([["é"], ["abc"]], object)})
    assert answer["upper"].tolist() == [["É".encode()], [b"ABC"]] and answer["length"].tolist() == [[1], [3]]


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        ("raise ValueError('too small')", 400, "too small"),
        ("raise KeyError('oops')", 500, "KeyError"),
        ("return None", 500, "returned NoneType for output 'y'"),
        ("return x * 1j", 500, "output 'y' is torch.complex64"),
    ],
)
def test_failed_runs(loader, body, status, reason):
    found, message = loader.failure(loader.load(module(body), X_TO_Y + UNCOMPILED), X)
    assert found == status and reason in message


@pytest.mark.parametrize(
    ("files", "options", "reason"),
    [
        (module("pass", top="import nowhere"), "{}", "model.py:2: ModuleNotFoundError"),
        ({"1/model.py": "class TritonPythonModel: ..."}, "{}", 'set backend: "python"'),
        (module("return x"), "[1]", "must be a JSON object"),
        (module("return x"), '{"speed": 11}', "unexpected keyword argument 'speed'"),
    ],
)
def test_failed_loads(loader, files, options, reason):
    assert reason in loader.refusal(files, X_TO_Y + parameters(TORCH_COMPILE_OPTIONAL_PARAMETERS=options))


def test_a_lone_file_is_the_python_backends(loader):
    assert "TritonPythonModel" in loader.refusal(module("return x"), tensors("input", "x") + tensors("output", "y"))


def layered(*lines):
    start = "\n        ".join(["super().__init__()", *lines])
    return {"1/model.py": module("return self.layer(x)")["1/model.py"] + f"    def __init__(self):\n        {start}\n"}


@pytest.mark.parametrize(
    ("lines", "parameter"),
    [
        (["self.layer = torch.nn.Linear(2, 2)"], "weight"),
        (["self.layer = torch.nn.Linear(2, 2).bfloat16()"], "weight"),
        (["self.layer = torch.nn.LazyLinear(2)"], "weight"),
        (["self.layer = torch.nn.Linear(2, 2)", "self.layer.load_state_dict({'weight': torch.eye(2)}, False)"], "bias"),
    ],
)
def test_random_weights_are_refused(loader, lines, parameter):
    message = loader.refusal(layered(*lines), X_TO_Y + UNCOMPILED)
    assert f"model.pt does not exist, and parameter 'layer.{parameter}' of Net has random values" in message


def test_a_module_may_load_its_own_weights(loader):
    weights = io.BytesIO()
    torch.save({"weight": 3 * torch.eye(2), "bias": torch.ones(2)}, weights)
    loading = "self.layer.load_state_dict(torch.load(__file__.replace('model.py', 'own.bin')))"
    files = layered("self.layer = torch.nn.Linear(2, 2)", loading) | {"1/own.bin": weights.getvalue()}
    assert loader.infer(loader.load(files, X_TO_Y + UNCOMPILED), X)["y"].tolist() == [4, 7]


def test_a_module_may_seed_its_weights(loader):
    name = loader.load(layered("torch.manual_seed(5)", "self.layer = torch.nn.Linear(2, 2)"), X_TO_Y + UNCOMPILED)
    torch.manual_seed(5)
    expected = torch.nn.Linear(2, 2)(torch.tensor([1.0, 2.0])).detach()
    np.testing.assert_allclose(loader.infer(name, X)["y"], expected, rtol=1e-5)
