"""A served MLflow model answers as `mlflow.pyfunc.load_model` does."""

import json
import textwrap

import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost
from mlflow.models import ModelSignature, infer_signature
from mlflow.types import ColSpec, Schema
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from support.tables import Tables, assert_same, churn_pipeline, customers, records
from tritonclient.utils import InferenceServerException

FRAME, STAYS = customers()
NUMBERS = np.random.default_rng(1).normal(size=(40, 3))
# Otherwise MLflow finds the requirements by loading the model in another process.
QUICKLY = {"pip_requirements": []}


def files_of(folder):
    return {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}


def serve(tables, folder):
    name = tables.load(files_of(folder))
    assert tables.config(name)["backend"] == "sklearn"
    return name, mlflow.pyfunc.load_model(str(folder))


def pyfunc(tmp_path, body, signature, parameters="model_input, params=None"):
    """A model that is saved as code, under the name that Triton's Python models have."""
    source = f"""import os
import mlflow, numpy as np, pandas as pd, pydantic

class Item(pydantic.BaseModel):
    name: str
    sizes: list[int]

class Custom(mlflow.pyfunc.PythonModel):
    def predict(self, context, {parameters}):
{textwrap.indent(textwrap.dedent(body), " " * 8)}

mlflow.models.set_model(Custom())
"""
    (tmp_path / "model.py").write_text(source)
    folder = tmp_path / "saved"
    mlflow.pyfunc.save_model(folder, python_model=str(tmp_path / "model.py"), signature=signature, **QUICKLY)
    return folder


@pytest.mark.parametrize("form", ["skops", "cloudpickle"])
def test_a_pipeline_with_columns_that_may_be_missing(tables, tmp_path, form):
    frame = FRAME.drop(columns="agreed").assign(agreed=True)
    pipeline = churn_pipeline().fit(frame, STAYS)
    options = {"serialization_format": form, "skops_trusted_types": ["numpy.dtype"], **QUICKLY}
    mlflow.sklearn.save_model(pipeline, tmp_path / "m", signature=infer_signature(frame, STAYS), **options)
    name, own = serve(tables, tmp_path / "m")
    assert_same(tables.predict(name, records(frame))["predict"], own.predict(frame))
    assert "dynamic_batching" in tables.config(name)
    for row in records(frame[2:6]):
        given = {field: value for field, value in row.items() if value is not None}
        assert_same(tables.predict(name, [given])["predict"], own.predict(frame[frame.id == row["id"]]))
    with pytest.raises(InferenceServerException, match=r"\[400\].*field 'region' is 9"):
        tables.predict(name, records(frame[:1].assign(region=9)))


def test_a_row_may_lack_an_optional_boolean(tables, tmp_path):
    frame = pd.DataFrame({"age": NUMBERS[:, 0], "agreed": pd.Series([True, False, np.nan, True] * 10, dtype=object)})
    encoder = make_column_transformer((OrdinalEncoder(encoded_missing_value=-2), ["agreed"]), remainder="passthrough")
    pipeline = make_pipeline(encoder, Ridge()).fit(frame, NUMBERS[:, 1])
    signature = infer_signature(frame, NUMBERS[:, 1])
    mlflow.sklearn.save_model(
        pipeline, tmp_path / "m", signature=signature, serialization_format="cloudpickle", **QUICKLY
    )
    name, own = serve(tables, tmp_path / "m")
    reply = tables.http.post(f"models/{name}/predict", json=records(frame))
    assert reply.is_success, reply.text
    assert_same(np.array([row["predict"] for row in reply.json()]), own.predict(frame))
    assert_same(tables.predict(name, [{"age": frame.age[2]}])["predict"], own.predict(frame)[2:3])


def test_a_forest_with_a_tensor_signature(tables, tmp_path):
    forest = RandomForestRegressor(3).fit(NUMBERS, NUMBERS[:, :2])
    signature = infer_signature(NUMBERS, forest.predict(NUMBERS))
    mlflow.sklearn.save_model(forest, tmp_path / "m", signature=signature, serialization_format="pickle", **QUICKLY)
    name, own = serve(tables, tmp_path / "m")
    assert_same(tables.infer(name, {"X": NUMBERS})["predict"], own.predict(NUMBERS))


def test_a_text_pipeline_and_its_chosen_method(tables, tmp_path):
    texts = FRAME.note.tolist()
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, STAYS)
    options = {"pyfunc_predict_fn": "predict_proba", "serialization_format": "pickle", **QUICKLY}
    signature = infer_signature(texts, pipeline.predict_proba(texts))
    mlflow.sklearn.save_model(pipeline, tmp_path / "m", signature=signature, **options)
    name, _ = serve(tables, tmp_path / "m")
    assert_same(tables.predict(name, [{"X": text} for text in texts])["predict"], pipeline.predict_proba(texts))


@pytest.mark.parametrize("wrapped", [True, False])
def test_xgboost(tables, tmp_path, wrapped):
    frame = FRAME[["age", "region", "member"]]
    model = xgboost.XGBClassifier(n_estimators=4, n_jobs=1).fit(frame, STAYS == "stays")
    answers = model.predict(frame) if wrapped else model.predict_proba(frame)[:, 1]
    signature = infer_signature(frame, answers)
    mlflow.xgboost.save_model(model if wrapped else model.get_booster(), tmp_path / "m", signature=signature, **QUICKLY)
    name, own = serve(tables, tmp_path / "m")
    assert_same(tables.predict(name, records(frame))["predict"], own.predict(frame))
    assert "dynamic_batching" in tables.config(name)


def test_own_code_with_params_an_optional_column_and_named_outputs(tables, tmp_path):
    body = """
        total = model_input.price * params["rate"] + sum(params["fees"]) + model_input.get("tip", 100)
        return pd.DataFrame({"total": total, "day": model_input.moment.dt.day_name() + params["price"]})
    """
    frame = pd.DataFrame({"price": [1.5, 2, 3], "moment": pd.date_range("2024-01-01", periods=3), "tip": [1, 2, 3]})
    inputs = Schema([ColSpec("double", "price"), ColSpec("datetime", "moment"), ColSpec("long", "tip", False)])
    outputs = Schema([ColSpec("double", "total"), ColSpec("string", "day")])
    params = infer_signature(params={"rate": 2.0, "fees": [1, 2], "price": "!"}).params
    name, own = serve(tables, pyfunc(tmp_path, body, ModelSignature(inputs, outputs, params)))
    assert "dynamic_batching" not in tables.config(name)
    for given in (frame, frame.drop(columns="tip")):
        served, expected = tables.predict(name, records(given)), own.predict(given)
        assert_same(served["total"], expected.total)
        assert_same(served["day"], expected.day)
    rates = [3.0, 5.0, 3.0]
    served = tables.predict(name, records(frame.assign(**{"rate": rates, "fees": [[7]] * 3, "params.price": "?"})))
    alone = [own.predict(frame[row : row + 1], {"rate": rates[row], "fees": [7], "price": "?"}) for row in range(3)]
    assert_same(served["total"], pd.concat(alone).total)
    assert_same(served["day"], pd.concat(alone).day)
    with pytest.raises(InferenceServerException, match=r"\[400\].*fees"):
        tables.predict(name, records(frame.assign(fees="many")))


def test_named_tensors(tables, tmp_path):
    arrays = {"image": np.arange(24, dtype=np.uint8).reshape(2, 3, 4), "word": np.array(["a", "ça"])}
    answers = {"sums": np.zeros((2, 4), np.float32), "loud": arrays["word"]}
    body = 'return {"sums": model_input["image"].sum(1, "f"), "loud": np.char.upper(model_input["word"])}'
    name, own = serve(tables, pyfunc(tmp_path, body, infer_signature(arrays, answers)))
    served = tables.infer(name, {"image": arrays["image"], "word": np.array([[b"a"], ["ça".encode()]], object)})
    for output, expected in own.predict(arrays).items():
        assert_same(served[output], expected)


def test_a_signature_from_type_hints(tables, tmp_path):
    body = 'return [{"name": item.name, "sum": sum(item.sizes)} for item in model_input]'
    name, own = serve(tables, pyfunc(tmp_path, body, None, "model_input: list[Item]"))
    items = [{"name": "a", "sizes": [1, 2]}, {"name": "b", "sizes": []}]
    served = tables.predict(name, [{"X": item} for item in items])["predict"]
    assert [json.loads(each) for each in served.flat] == own.predict(items)
    assert tables.metadata(name)["properties"]["plain"]["inputs"]["X"]["schema"]["required"] == ["name", "sizes"]
    with pytest.raises(InferenceServerException, match=r"\[400\]"):
        tables.predict(name, [{"X": {"name": "a"}}])


def test_an_answer_that_breaks_the_signature_is_not_rounded(tables, tmp_path):
    signature = infer_signature(pd.DataFrame({"x": [1.0]}), np.array([1]))
    name, _ = serve(tables, pyfunc(tmp_path, "return model_input.x.to_numpy()", signature))
    assert tables.predict(name, [{"x": 2}])["predict"].tolist() == [[2]]
    with pytest.raises(InferenceServerException, match=r"\[500\].*int64 does not hold"):
        tables.predict(name, [{"x": 2.5}])


def test_a_model_with_no_signature_says_what_to_do(tables, tmp_path):
    assert "input_example=X" in tables.refusal(files_of(pyfunc(tmp_path, "return model_input", None)))


def test_a_folder_is_served_as_it_is_with_telemetry_off(tmp_path):
    body = "return [str(mlflow.environment_variables.MLFLOW_DISABLE_TELEMETRY.get())]"
    folder = pyfunc(tmp_path, body, infer_signature(pd.DataFrame({"x": [1.0]}), ["text"]))
    flags = ("--backend-config=allow-pickle=true", "--load-model=*")
    # DO_NOT_TRACK keeps MLflow quiet even if this test fails.
    with Tables.serve(folder, *flags, env={"MLFLOW_DISABLE_TELEMETRY": "false", "DO_NOT_TRACK": "true"}) as tables:
        assert tables.predict("saved", [{"x": 1}])["predict"].tolist() == [[b"True"]]
