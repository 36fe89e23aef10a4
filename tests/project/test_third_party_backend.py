"""docs/extending/writing-a-backend.md: its package works when installed from a wheel, and its reference is whole."""

import ast
import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
import skops.io
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import despina.backend
import despina.plugins
import despina.testing
from despina.testing import ServerProcess, write_model
from despina.testing.conformance import CAPABILITIES

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/extending/writing-a-backend.md").read_text(encoding="utf-8")
LISTINGS = dict(re.findall(r"<!-- (\S+) -->\n```\w+\n(.*?)```", GUIDE, re.DOTALL))
ROWS = np.random.default_rng(0).normal(size=(20, 2))


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True)


def infer(server, model, rows):
    body = {"inputs": [{"name": "X", "datatype": "FP64", "shape": rows.shape, "data": rows.tolist()}]}
    return httpx.post(f"http://{server.http}/v2/models/{model}/infer", content=json.dumps(body), timeout=60)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The `bin` folder of an environment that has the two wheels and what they ask for."""
    folder = tmp_path_factory.mktemp("clean")
    for package in ("core", "examples/skops-backend"):
        uv("build", "--wheel", "--out-dir", folder / "wheels", ROOT / package)
    uv("venv", "--python", sys.executable, folder / "env")
    uv("pip", "install", "--python", folder / "env/bin/python", *(folder / "wheels").glob("*.whl"))
    return folder / "env/bin"


def test_the_guides_steps_work_in_a_clean_environment(installed, tmp_path):
    (training,) = re.findall(r"### 3\. Serve with it\n\n```python\n(.*?)```", GUIDE, re.DOTALL)
    (body,) = re.findall(r"-d '(.*)'", GUIDE)
    subprocess.run([installed / "python", "-c", training], cwd=tmp_path, check=True)
    with ServerProcess(tmp_path / "models", command=[str(installed / "despina")]) as server:
        response = httpx.post(f"http://{server.http}/v2/models/iris/infer", content=body, timeout=60)
        refused = infer(server, "iris", np.full((1, 4), np.nan))
    outputs = {output["name"]: output["data"] for output in response.json()["outputs"]}
    pipeline = skops.io.load(tmp_path / "models/iris/1/model.skops")
    assert outputs["predict"] == ["setosa"]
    np.testing.assert_allclose([outputs["predict_proba"]], pipeline.predict_proba([[5.1, 3.5, 1.4, 0.2]]))
    assert refused.status_code == 400
    assert "NaN" in refused.json()["error"]


def test_only_the_operator_can_trust_a_type(tmp_path):
    pipeline = make_pipeline(FunctionTransformer(np.nan_to_num), Ridge()).fit(ROWS, ROWS.sum(axis=1))
    content = skops.io.dumps(pipeline)
    (untrusted,) = skops.io.get_untrusted_types(data=content)
    config = f'parameters {{ key: "trusted" value {{ string_value: "{untrusted}" }} }}'
    write_model(tmp_path, "ridge", config, {"1/model.skops": content})
    with ServerProcess(tmp_path, "--model-control-mode=explicit") as server:
        error = httpx.post(f"http://{server.http}/v2/repository/models/ridge/load", timeout=300).json()["error"]
    assert f"--backend-config='skops,trusted={untrusted}'" in error
    with ServerProcess(tmp_path, f"--backend-config=skops,trusted={untrusted}") as server:
        np.testing.assert_allclose(
            infer(server, "ridge", ROWS[:3]).json()["outputs"][0]["data"], pipeline.predict(ROWS[:3])
        )


def test_the_guide_lists_the_example_as_it_is():
    sources = {str(path.relative_to(ROOT)) for path in ROOT.glob("examples/skops-backend/src/*/[a-z]*.py")}
    assert sources and sources < set(LISTINGS)
    for path, listing in LISTINGS.items():
        assert listing == (ROOT / path).read_text(encoding="utf-8"), f"the guide's copy of {path} is out of date"


def public_members(kind):
    names = {*vars(kind), *inspect.get_annotations(kind)}
    names |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    return {name for name in names if not name.startswith(("_", "test_", "pytest_", "setup_", "teardown_"))}


@pytest.mark.parametrize("module", [despina.backend, despina.plugins, despina.testing], ids=lambda m: m.__name__)
def test_the_reference_has_every_public_name(module):
    (section,) = re.findall(rf"^## {module.__name__}\n(.*?)(?=^## |\Z)", GUIDE, re.DOTALL | re.MULTILINE)
    mentioned = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", section))))
    names = set(module.__all__)
    for value in [getattr(module, name) for name in module.__all__]:
        # Codes are Triton's, and aliases such as Array are numpy's.
        if inspect.isclass(value) and value.__module__.startswith("despina") and value is not despina.backend.Code:
            names |= public_members(value)
    if module is despina.plugins:
        names |= {"despina_backends", "despina_commands", "despina_routes"}
    if module is despina.testing:
        names |= set(CAPABILITIES)
    assert names - mentioned == set()


@pytest.mark.parametrize(
    "packages",
    [
        "backends/*",
        "extensions/kafka",
        "extensions/openai",
        "extensions/predict",
        "extensions/tools",
        "examples/plugin",
    ],
)
def test_our_own_packages_use_only_the_public_api(packages):
    public = {
        module.__name__: module.__all__ for module in (despina, despina.backend, despina.plugins, despina.testing)
    }
    public["despina.backend.cuda"] = importlib.import_module("despina.backend.cuda").__all__
    for module in pkgutil.iter_modules(despina.plugins.__path__, "despina.plugins."):
        public[module.name] = importlib.import_module(module.name).__all__
        public["despina.plugins"] = [*public["despina.plugins"], module.name.rpartition(".")[2]]
    public["despina"] = [*despina.__all__, "backend", "plugins"]
    files = list(ROOT.glob(f"{packages}/src/**/*.py"))
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                assert not [alias.name for alias in node.names if alias.name.startswith("despina.")], file
            elif isinstance(node, ast.ImportFrom) and str(node.module).partition(".")[0] == "despina":
                assert {alias.name for alias in node.names} <= set(public.get(node.module, ())), file
