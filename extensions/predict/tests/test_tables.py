"""A scikit-learn pipeline through the routes and `despina score`, alone and as a step of an ensemble."""

import io
import json

import httpx
import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support.tools_models import step

from benchmarks.workloads import tensor
from despina.cli import main
from despina.testing import ServerProcess, write_model

PICKLES = "--backend-config=allow-pickle=true"


@pytest.fixture(scope="module")
def table():
    """Each column but the first lacks some values. The pipeline drops `id` and `note`."""
    random, rows = np.random.default_rng(0), 60

    def column(*values):
        return pd.Series(random.choice(np.array([*values, np.nan], object), rows), dtype=object)

    return pd.DataFrame(
        {
            "id": [f"{number:05}" for number in range(rows)],
            "age": column(18, 41.5, 77).astype(float),
            "plan": column("basic", "pro"),
            "member": column(True, False),
            "note": column("called"),
        }
    )


@pytest.fixture(scope="module")
def pipeline(table):
    columns = make_column_transformer((SimpleImputer(), ["age"]), (OneHotEncoder(), ["plan", "member"]))
    classes = np.where((table["plan"] == "pro") ^ table["member"].isna(), "stays", "leaves")
    return make_pipeline(columns, LogisticRegression(max_iter=1000)).fit(table, classes)


@pytest.fixture(scope="module")
def models(pipeline, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    joblib.dump(pipeline, file := io.BytesIO())
    write_model(folder, "churn", None, {"1/model.joblib": file.getvalue()})
    inputs = {"age": "FP64", "plan": "STRING", "member": "STRING"}
    ends = "".join(tensor("input", name, [1], datatype) for name, datatype in inputs.items())
    ends += tensor("output", "predict", [1], "STRING") + tensor("output", "predict_proba", [2], "FP64")
    only = step("churn", {name: name for name in inputs}, {name: name for name in ("predict", "predict_proba")})
    write_model(folder, "outer", f'platform: "ensemble" max_batch_size: 8 {ends} ensemble_scheduling {{ {only} }}', {})
    return folder


def test_the_routes_answer_as_the_library_does(models, table, pipeline):
    rows = json.loads(table[["member", "plan", "age"]].to_json(orient="records"))
    expected = pipeline.predict_proba(table)
    with ServerProcess(models, PICKLES) as server, httpx.Client(timeout=60, trust_env=False) as http:
        for name in ("churn", "outer"):
            reply = http.post(f"http://{server.http}/v2/models/{name}/predict", json=rows)
            assert reply.is_success, reply.text
            assert [row["predict"] for row in reply.json()] == pipeline.predict(table).tolist()
            scores = [{each["label"]: each["score"] for each in row["predict_proba"]} for row in reply.json()]
            np.testing.assert_allclose(pd.DataFrame(scores)[pipeline.classes_], expected)
        reply = http.post(f"http://{server.http}/v1/models/churn:predict", json={"instances": rows})
        np.testing.assert_allclose([row["predict_proba"] for row in reply.json()["predictions"]], expected)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_score_answers_as_the_library_does(models, table, pipeline, tmp_path, suffix):
    given, scored = tmp_path / f"in.{suffix}", tmp_path / "out.parquet"
    if suffix == "parquet":
        table = table.assign(plan=None)  # Such a column has no type.
    getattr(table, f"to_{suffix}")(given, index=False)
    assert main(["score", str(models / "churn"), str(given), "-o", str(scored), PICKLES]) == 0
    result = pd.read_parquet(scored)
    if suffix == "parquet":
        table = table.assign(plan=pd.Series(np.nan, table.index, object))
    assert list(result["id"]) == list(table["id"]) and list(result["predict"]) == pipeline.predict(table).tolist()
    np.testing.assert_allclose(result["predict_proba[stays]"], pipeline.predict_proba(table)[:, 1])
