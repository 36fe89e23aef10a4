"""Python models that were written for numpy 1, on a server that has numpy 2."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.python_models import TENSORS, infer, outputs, source, tell, write_puppet

from despina.backend.numpy1 import REMOVED
from despina.testing import ServerProcess, write_model

OLD = """
def execute(self, requests):
    x = pb.get_input_tensor_by_name(requests[0], "X").as_numpy()
    nan = np.NaN if hasattr(np, "NaN") else np.nan
    fine = int(x[0]), np.nan, np.bytes_
    count = int(x)
    return [answer(Y=np.float32([count, np.product([2, 3])]))]
"""
# Each works on numpy 1 and fails on numpy 2.
HABITS = [
    "np.string_",
    "np.in1d",
    "from numpy import NaN",
    "import numpy.lib.function_base",
    "x.astype('float_')",
    "x.tostring()",
    "x.ptp()",
    "int(x)",
    "np.zeros(2)[0] = x",
    "np.array([1], copy=False)",
    "np.fromstring(b'abcd', np.uint8)",
    "np.uint8(3) + 300",
    "np.reshape(x, newshape=(1,))",
    "np.percentile(x, 50, interpolation='linear')",
    "bool(np.ones(0))",
]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_model(root, "old", f'backend: "python" {TENSORS}', {"1/model.py": source(OLD)})
    for name in ("one", "two"):
        write_puppet(root, name)
    return root


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def server(repository, cache):
    with ServerProcess(repository, "--numpy=1", "--numpy=two=2", env={"DESPINA_CACHE": str(cache)}) as server:
        yield server


def test_the_flag_runs_a_model_on_numpy_1_beside_the_servers_other_packages(server):
    assert outputs(infer(server, "old", [4])) == {"Y": [4, 6]}
    code = "import sklearn.preprocessing as p; told = [np.__version__, p.scale([1, 3]).tolist()]"
    assert tell(server, "one", code) == ["1.26.4", [-1, 1]]
    assert tell(server, "two", code) == [np.__version__, [-1, 1]]
    assert server.log.count("installing numpy") == 1


@pytest.mark.parametrize("code", HABITS)
def test_an_error_names_the_flag_which_then_helps(server, code):
    assert "start the server with --numpy=1" in infer(server, "two", two=code).json()["error"]
    assert infer(server, "one", one=code).is_success


def test_an_error_that_the_model_catches_names_it_too(server):
    code = "try: np.NaN\nexcept Exception as error: response = pb.InferenceResponse(error=pb.TritonError(str(error)))"
    assert "--numpy=1" in infer(server, "two", two=code).json()["error"]


@pytest.mark.parametrize("code", ["np.float", "np.prodcut", "1 / 0"])
def test_an_error_that_numpy_1_has_too_does_not(server, code):
    assert "--numpy" not in infer(server, "two", two=code).json()["error"]
    assert infer(server, "one", one=code).status_code == 500


def test_numpy_1_has_every_name_that_it_is_said_to_have(server):
    assert tell(server, "one", f"told = [name for name in {sorted(REMOVED)} if not hasattr(np, name)]") == []


def test_an_environment_from_requirements_gets_numpy_1_too(tmp_path, cache):
    write_puppet(tmp_path, "m", files={"requirements.txt": "numpy"})
    with ServerProcess(tmp_path, "--numpy=1", "--allow-requirements", env={"DESPINA_CACHE": str(cache)}) as server:
        assert tell(server, "m", "told = np.__version__") == "1.26.4"


def test_check_finds_the_lines_until_the_flag_is_given(repository, cache, monkeypatch):
    def check(*flags):
        command = [sys.executable, "-m", "despina", "check", repository / "old", "--json", *flags]
        report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        return report["models"][0]["warnings"], {need["name"]: need["status"] for need in report["needs"]}["numpy"]

    monkeypatch.setenv("DESPINA_CACHE", str(cache))
    file = repository / "old/1/model.py"
    line = file.read_text().splitlines().index("        count = int(x)") + 1
    (warning,), status = check()
    assert warning.startswith(f"{file}:{line}: int() of an array works on numpy 1")
    assert f"(see also model.py:{line + 1}); start the server with --numpy=1" in warning
    assert "--numpy=1" in status
    assert check("--numpy=1") == ([], "1.26, as on Triton")
