"""Feature names and class labels belong to a version, and reach its clients."""

import json
import pickle
import subprocess
import sys

import httpx
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.ensemble import RandomForestClassifier
from support.tools_models import step

from benchmarks.workloads import tensor, tiny
from despina.testing import ServerProcess, write_model

PEOPLE = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=["age", "income", "debt"])
RISKY = PEOPLE["debt"] > PEOPLE["age"]
RISK = xgboost.XGBClassifier(n_estimators=5, n_jobs=1).fit(PEOPLE, RISKY)
REORDERED = xgboost.XGBClassifier(n_estimators=5, n_jobs=1).fit(PEOPLE[["debt", "age", "income"]], RISKY)
PETS = RandomForestClassifier(5, random_state=0).fit(PEOPLE, np.where(RISKY, "cat", "dog"))
LABELLED = 'max_batch_size: 8 output { name: "%s" label_filename: "labels.txt" }'


def saved(model):
    return bytes(model.get_booster().save_raw("json"))


def despina(*arguments):
    return subprocess.run([sys.executable, "-m", "despina", *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    pinned = "version_policy { specific { versions: 1 } }"
    write_model(folder, "risk", pinned, {"1/xgboost.json": saved(RISK), "2/xgboost.json": saved(REORDERED)})
    write_model(folder, "pets", None, {"1/model.pkl": pickle.dumps(PETS)})
    ends = tensor("input", "person", [3]) + tensor("output", "pet", [2])
    steps = step("pets", {"input__0": "person"}, {"output__0": "pet"})
    write_model(folder, "outer", f'platform: "ensemble" max_batch_size: 8 {ends} ensemble_scheduling {{ {steps} }}', {})
    return folder


@pytest.fixture(scope="module")
def server(repository):
    flags = ["--model-control-mode=explicit", "--load-model=*", "--backend-config=fil,allow-pickle=true"]
    with ServerProcess(repository, *flags, "--hosting=pets=process") as server:
        yield server


@pytest.fixture
def http(server):
    with httpx.Client(base_url=f"http://{server.http}/v2/", timeout=120) as client:
        yield client


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_infer_matches_columns_by_name_and_shows_labels(server, tmp_path, protocol):
    PEOPLE[["debt", "age", "income"]].assign(id="x").to_csv(tmp_path / "people.csv")
    done = despina(
        "infer", "outer", tmp_path / "people.csv", "--json", "-u", f"{protocol}://{getattr(server, protocol)}"
    )
    assert [json.loads(line)["pet"][0]["label"] for line in done.stdout.splitlines()] == list(PETS.predict(PEOPLE))


def test_the_metadata_has_them(http):
    features = [{"name": "age"}, {"name": "income"}, {"name": "debt"}]
    expected = {"features": {"input__0": features}, "labels": {"output__0": ["cat", "dog"]}}
    assert http.get("models/pets").json()["properties"] == expected | {"fp64_inputs": {"input__0": "rounded"}}


def test_a_version_with_other_features_takes_no_requests_of_the_live_one(http, server):
    change = "in its input 'input__0', feature 0 is 'debt', not 'age'"
    for traffic in ("share", "mirror"):
        refused = http.post("repository/models/risk/rollout/stage", json={"version": 2, traffic: 0.1})
        assert refused.status_code == 400 and change in refused.json()["error"]
    assert change in http.post("repository/models/risk/rollout/stage", json={"version": 2}).json()["warning"]
    assert change in server.log
    assert http.get("models/risk/versions/2").json()["properties"]["features"]["input__0"][0] == {"name": "debt"}


def test_add_asks_before_it_changes_the_features(tmp_path):
    write_model(tmp_path / "models", "risk", None, {"1/xgboost.json": saved(RISK)})
    (tmp_path / "risk.json").write_bytes(saved(REORDERED))
    done = despina("add", tmp_path / "risk.json", "--model-repository", tmp_path / "models")
    assert done.returncode == 1 and "feature 0 is 'debt', not 'age'" in done.stderr
    assert not (tmp_path / "models/risk/2").exists()


@pytest.mark.parametrize(("lines", "expected"), [("dog\ncat", ["cat", "dog"]), ("Katze\nHund", ["Katze", "Hund"])])
def test_a_label_file_may_rename_the_classes_but_not_reorder_them(http, repository, lines, expected):
    write_model(repository, "renamed", LABELLED % "output__0", {"1/model.pkl": pickle.dumps(PETS), "labels.txt": lines})
    http.post("repository/models/renamed/load").raise_for_status()
    assert http.get("models/renamed").json()["properties"]["labels"] == {"output__0": expected}


@pytest.mark.parametrize("count", [15, 17])
def test_a_label_file_that_does_not_fit_fails_the_load(http, repository, count):
    write_model(repository, "shifted", LABELLED % "y", {"1/model.onnx": tiny.model, "labels.txt": "class\n" * count})
    error = http.post("repository/models/shifted/load").json()["error"]
    assert f"labels.txt has {count} labels, which do not fit output 'y' with dims [16]" in error


def trained_on(**columns):
    model = xgboost.XGBClassifier(n_estimators=2, n_jobs=1, enable_categorical=True)
    return model.fit(PEOPLE.assign(**columns), RISKY)


def towns(*names):
    return pd.Categorical(["Ayr", "Bath"] * 30, names)


@pytest.mark.parametrize(
    ("first", "second", "conflict"),
    [
        (RISK, RISK, ""),
        (RISK, REORDERED, "column 0 of 'person' as 'debt', but an earlier step takes it as 'age'"),
        (trained_on(debt=towns("Ayr", "Bath")), trained_on(debt=towns("Bath", "Ayr")), "with code 0 for 'Bath'"),
    ],
    ids=["same", "order", "categories"],
)
def test_steps_that_share_a_tensor_must_agree_on_its_columns(http, repository, request, first, second, conflict):
    name, ends, steps = f"both_{request.node.callspec.id}", tensor("input", "person", [3]), []
    for output, model in (("a", first), ("b", second)):
        write_model(repository, f"{name}_{output}", None, {"1/xgboost.json": saved(model)})
        ends += tensor("output", output, [-1])
        steps.append(step(f"{name}_{output}", {"input__0": "person"}, {"output__0": output}))
    config = f'platform: "ensemble" max_batch_size: 8 {ends} ensemble_scheduling {{ {" ".join(steps)} }}'
    write_model(repository, name, config, {})
    loaded = http.post(f"repository/models/{name}/load")
    if conflict:
        assert conflict in loaded.json()["error"]
    else:
        features = http.get(f"models/{name}").json()["properties"]["features"]["person"]
        assert [feature["name"] for feature in features] == list(PEOPLE)
