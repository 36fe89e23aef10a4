"""Which files load, with whose permission, on which backend, and what the others' errors say."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import sklearn
import skops.io
from sklearn.cluster import DBSCAN
from sklearn.ensemble import RandomForestRegressor, VotingRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support.control import PYTHON, adder, script
from support.tables import Tables, assert_same, dumped, module_from

from despina_sklearn.files import contests

ROWS = np.random.default_rng(0).normal(size=(20, 2))
RIDGE = Ridge().fit(ROWS, ROWS[:, 0])
FOREST = RandomForestRegressor(2).fit(ROWS, ROWS[:, 0])
NAMED = 'backend: "sklearn"'
STEPS = "from scale import FACTOR\n\ndef scaled(array):\n    return array * FACTOR\n"


@pytest.mark.parametrize(
    ("file", "content", "config"),
    [
        ("model.joblib", dumped(RIDGE, compress=3), None),
        ("model.pkl", pickle.dumps(RIDGE), None),
        ("model.pickle", pickle.dumps(RIDGE, 0), None),
        ("model.skops", skops.io.dumps(RIDGE), NAMED),
        ("ridge.sav", dumped(RIDGE), f'{NAMED} default_model_filename: "ridge.sav"'),
    ],
    ids=["joblib", "pickle", "oldest pickle", "skops", "any name"],
)
def test_each_format(tables, file, content, config):
    name = tables.load({file: content}, config)
    assert tables.config(name)["backend"] == "sklearn"
    assert_same(tables.infer(name, {"X": ROWS})["predict"], RIDGE.predict(ROWS))


@pytest.mark.parametrize("compress", [0, "zlib", "gzip", "bz2", "xz", "lzma"])
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_bare_forest_is_left_to_fil(tmp_path, compress, protocol):
    file = tmp_path / "model.joblib"
    voters = VotingRegressor([("forest", FOREST)])
    for estimator, ours in [(FOREST, False), (make_pipeline(FOREST), True), (voters, True), (RIDGE, True)]:
        file.write_bytes(dumped(estimator, compress=compress, protocol=protocol))
        assert contests(file, file) == ours, estimator


def test_other_backends_keep_their_files_and_give_no_warning(tables):
    beside = {"model.pkl": pickle.dumps(RIDGE)}
    for backend, files, config in [
        ("fil", {"model.pkl": pickle.dumps(FOREST)}, None),
        ("skops", {"model.skops": skops.io.dumps(RIDGE)}, None),
        ("onnxruntime", {"model.onnx": adder(1), "MLmodel": "flavors: {}", **beside}, None),
        ("python", {"model.py": script(), **beside}, PYTHON.partition("\n")[2]),
    ]:
        assert tables.config(tables.load(files, config))["backend"] == backend
    assert "allow-pickle" not in tables.server.log


def test_only_the_operator_can_allow_code_to_run(tmp_path):
    marker = tmp_path / "ran"

    class Telltale:
        def __reduce__(self):
            return open, (str(marker), "w")

    telltale = f"open({str(marker)!r}, 'w')\n"
    with module_from(tmp_path, "steps", "def same(x):\n    return x\n") as steps:
        untrusted = skops.io.dumps(FunctionTransformer(steps.same).fit(ROWS))
    asks = NAMED + ' parameters { key: "allow-pickle" value { string_value: "true" } }'
    (tmp_path / "models").mkdir()
    with Tables.serve(tmp_path / "models", "--hosting=thread", "--backend-config=fil,allow-pickle=true") as tables:
        for files in (
            {"model.joblib": pickle.dumps(Telltale())},
            {"model.skops": pickle.dumps(Telltale())},
            {"model.skops": untrusted, "steps.py": telltale},
            {"MLmodel": "flavors: {python_function: {loader_module: steps}}", "steps.py": telltale},
        ):
            assert "--backend-config=allow-pickle=true" in tables.refusal(files, asks)
        name = tables.load({"model.skops": skops.io.dumps(RIDGE), "pyarrow.py": telltale}, NAMED)
        assert_same(tables.infer(name, {"X": ROWS})["predict"], RIDGE.predict(ROWS))
    assert not marker.exists()


def saved_by(release, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sklearn.base.__version__", release)
        return pickle.dumps(RIDGE)


def test_another_release_is_named(tables, monkeypatch):
    old = saved_by("1.2.2", monkeypatch)
    words = f"was saved by scikit-learn 1.2.2, but {sklearn.__version__} is installed; install scikit-learn==1.2.2"
    assert words in (error := tables.refusal({"model.pkl": old})) and "allow-other-release" in error
    assert words in tables.refusal({"model.pkl": old.replace(b"._ridge", b"._gone_")})
    patch = ".".join([*sklearn.__version__.split(".")[:2], "99"])
    tables.load({"model.pkl": saved_by(patch, monkeypatch)})
    tables.server.wait_for_log(f"was saved by scikit-learn {patch}")


REFUSED = {
    "needs the module 'catboost', which is not installed": b"\x80\2ccatboost\nCatBoost\n)\x81.",
    "move that code to a module beside the file": b"\x80\2c__main__\nCleaner\n)\x81.",
    "holds a builtins.dict, not a scikit-learn estimator": pickle.dumps({"model": RIDGE}),
    "its Ridge has not been fitted": pickle.dumps(Ridge()),
    "its DBSCAN has no predict or transform": pickle.dumps(DBSCAN().fit(ROWS)),
    "it would open files": pickle.dumps(CountVectorizer().fit(["some text"]).set_params(input="filename")),
    "cannot read": pickle.dumps(RIDGE)[:100],
}


@pytest.mark.parametrize("complaint", REFUSED)
def test_refusals_name_their_cause(tables, complaint):
    assert complaint in tables.refusal({"model.pkl": REFUSED[complaint]})


def despina(*arguments, cwd):
    command = [sys.executable, "-m", "despina", *arguments, "--backend-config=allow-pickle=true"]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_serve_add_and_check_take_a_file_with_its_modules(tmp_path):
    (tmp_path / "scale.py").write_text("FACTOR = 3\n")
    (tmp_path / "train.py").write_text("raise SystemExit\n")
    (tmp_path / "pipeline.columns.json").write_text("2")
    with module_from(tmp_path, "steps", STEPS) as steps:
        pipeline = make_pipeline(FunctionTransformer(steps.scaled), Ridge()).fit(ROWS, ROWS[:, 0])
        (tmp_path / "pipeline.joblib").write_bytes(dumped(pipeline, compress=3))
    del sys.modules["scale"]
    with Tables.serve(tmp_path / "pipeline.joblib", "--backend-config=allow-pickle=true", "--load-model=*") as tables:
        assert_same(tables.infer("pipeline", {"X": ROWS})["predict"], pipeline.predict(ROWS))
    despina("add", "pipeline.joblib", cwd=tmp_path)
    added = {path.name for path in (tmp_path / "models/pipeline/1").iterdir()} - {"__pycache__"}
    assert added == {"model.joblib", "model.columns.json", "steps.py", "scale.py"}
    (report,) = json.loads(despina("check", "models", "--json", cwd=tmp_path))["models"]
    assert (report["backend"], report["faults"]) == ("sklearn", [])
