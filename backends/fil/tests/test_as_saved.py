"""A model answers as the object that saved it would, and keeps the names that it was trained with."""

import pickle
import re
from pathlib import Path

import httpx
import lightgbm
import numpy as np
import pandas as pd
import pytest
import tritonclient.http
import xgboost
from sklearn import ensemble
from support.forests import assert_close, config, table, train_xgboost

X, LABELS = table()
FULL = np.nan_to_num(X)
PLANS, SIZES = ["basic", "cats", "pro"], [1, 2, 3, 4, 5, 6]


def customers(plans=PLANS):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "cats": random.normal(size=300).astype(np.float32),
            "plan": pd.Categorical(random.choice(plans, 300)),
            "size": pd.Categorical(random.choice(SIZES, 300)),
        }
    )
    return frame, (frame["cats"] > 0) ^ (frame["plan"] == plans[0]) ^ frame["size"].isin([2, 5])


def saved(model, path):
    model.save_model(path)
    return {f"1/{path.name}": path}


def properties(forests, name):
    """Those that hold names."""
    shown = forests.client.get_model_metadata(name)["properties"]
    return {key: shown[key] for key in ("features", "labels") if key in shown}


def encoded(frame, features):
    """The frame as a client would send it, going by the metadata alone."""
    columns = [
        frame[each["name"]].map(each["categories"].index) if "categories" in each else frame[each["name"]]
        for each in features
    ]
    return np.stack([np.asarray(column, np.float32) for column in columns], axis=1)


@pytest.mark.parametrize("format", ["json", "ubj"])
@pytest.mark.parametrize("settings", [{}, {"num_parallel_tree": 2}, {"booster": "dart", "rate_drop": 0.3}], ids=str)
def test_early_stopping(forests, tmp_path, format, settings):
    y = LABELS["classes"]
    model = xgboost.XGBClassifier(early_stopping_rounds=10, learning_rate=1, n_jobs=1, **settings)
    model.fit(X[:100], y[:100], eval_set=[(X[100:], y[100:])], verbose=False)
    best, every = model.predict_proba(X), model.get_booster().inplace_predict(X)
    assert np.abs(best - every).max() > 0.1
    files = saved(model, tmp_path / f"xgboost.{format}")
    assert_close(forests.predict(files, X), best)
    assert_close(forests.predict(files, X, config(use_best_iteration=False)), every)
    files = saved(model.get_booster(), tmp_path / f"xgboost.{format}")
    assert_close(forests.predict(files, X), every)
    assert_close(forests.predict(files, X, config(use_best_iteration=True)), best)


@pytest.mark.parametrize("format", ["json", "model"])
def test_a_wrapper_saved_by_release_1(forests, format):
    data = Path(__file__).parent / "data"
    recorded = np.loadtxt(data / "old_wrapper.csv", np.float32, delimiter=",")
    name = forests.load({f"1/xgboost.{format}": data / f"old_wrapper.{format}"})
    assert_close(forests.infer(name, recorded[:, :-3])["output__0"], recorded[:, -3:])


def test_softmax_gives_the_class_unless_the_config_asks_for_more(forests):
    trained = train_xgboost("classes", objective="multi:softmax")
    assert_close(forests.predict(trained.files, X), trained.predict(X))
    assert_close(forests.predict(trained.files, X, config([3])).argmax(axis=1), trained.predict(X))


@pytest.mark.parametrize("kind", ["xgboost.json", "xgboost.ubj", "model.txt", "ordered", "model.pkl"])
def test_categories_from_pandas(forests, tmp_path, kind):
    frame, y = customers()
    if kind == "model.pkl":
        frame.loc[:20, "plan"] = None
        model = ensemble.HistGradientBoostingClassifier(max_iter=10).fit(frame, y)
        files, frame = {"1/model.pkl": pickle.dumps(model)}, frame[21:]
    elif kind.startswith("xgboost"):
        model = xgboost.XGBClassifier(n_estimators=10, enable_categorical=True, n_jobs=1).fit(frame, y)
        files = saved(model, tmp_path / kind)
    else:
        if kind == "ordered":
            frame["size"] = frame["size"].cat.as_ordered()
        model = lightgbm.LGBMClassifier(n_estimators=10, n_jobs=1, verbose=-1).fit(frame, y)
        files = saved(model.booster_, tmp_path / "model.txt")
    name = forests.load(files, config(predict_proba=True))
    features = properties(forests, name)["features"]["input__0"]
    assert features[:2] == [{"name": "cats"}, {"name": "plan", "categories": PLANS}]
    assert_close(forests.infer(name, encoded(frame, features))["output__0"], model.predict_proba(frame))


def test_whole_categories_that_fp32_does_not_hold(forests):
    frame, y = customers(dates := [20240101, 20240102, 20240103, 20240105])
    model = ensemble.HistGradientBoostingClassifier(max_iter=10).fit(frame, y)
    name = forests.load({"1/model.pkl": pickle.dumps(model)}, config(predict_proba=True))
    features = properties(forests, name)["features"]["input__0"]
    assert features[1] == {"name": "plan", "categories": dates}
    assert_close(forests.infer(name, encoded(frame, features))["output__0"], model.predict_proba(frame))


def test_categories_that_xgboost_cuts_short_are_not_shown(forests, tmp_path):
    frame, y = customers(["Bern", "Genève", "Zürich"])
    model = xgboost.XGBClassifier(n_estimators=3, enable_categorical=True, n_jobs=1).fit(frame, y)
    name = forests.load(saved(model, tmp_path / "xgboost.ubj"))
    assert properties(forests, name)["features"]["input__0"][1] == {"name": "plan"}
    assert re.search("feature 'plan' .* send their codes", forests.server.log)


@pytest.mark.parametrize("format", ["json", "ubj"])
def test_feature_names_that_are_not_ascii(forests, tmp_path, format):
    frame = pd.DataFrame(X, columns=["âge", "収入", "a b", "attributes", "e"])
    model = xgboost.XGBRegressor(n_estimators=3, n_jobs=1).fit(frame, LABELS["value"])
    name = forests.load(saved(model, tmp_path / f"xgboost.{format}"))
    assert [each["name"] for each in properties(forests, name)["features"]["input__0"]] == list(frame)
    assert_close(forests.infer(name, X)["output__0"], model.predict(frame))


def test_made_up_names_are_not_shown(forests):
    booster = lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(X, LABELS["value"]), 2)
    assert properties(forests, forests.load({"1/model.txt": booster.model_to_string()})) == {}


def test_classes_are_those_that_the_model_was_trained_on(forests):
    words = ensemble.RandomForestClassifier(5).fit(X, np.array(["low", "mid", "high"])[LABELS["classes"]])
    name = forests.load({"1/model.pkl": pickle.dumps(words)})
    assert properties(forests, name) == {"labels": {"output__0": ["high", "low", "mid"]}}
    for y in (LABELS["classes"] * 10 + 1, LABELS["binary"] * 2 - 1, LABELS["flags"] * [5, -3]):
        numbers = ensemble.RandomForestClassifier(5).fit(X, y)
        served = forests.predict({"1/model.pkl": pickle.dumps(numbers)}, X, config(is_classifier=True))
        assert_close(served, numbers.predict(X))


def test_an_isolation_forest_has_its_own_threshold(forests):
    model = ensemble.IsolationForest(n_estimators=20, contamination=0.02, random_state=0).fit(FULL)
    served = forests.predict({"1/model.pkl": pickle.dumps(model)}, FULL, config(is_classifier=True))
    assert_close(served, model.predict(FULL) == -1)


@pytest.mark.parametrize("declared", ["", ' input { name: "input__0" data_type: TYPE_FP64 }'])
@pytest.mark.parametrize("framework", ["lightgbm", "histogram", "forest"])
def test_fp64_rows_take_their_own_paths(forests, framework, declared):
    random = np.random.default_rng(0)
    # FP32 cannot tell these times apart.
    rows = np.c_[1.7e9 + random.integers(0, 60, 400), random.integers(0, 10, 400) / 10, random.integers(0, 5, 400)]
    y = rows[:, 0] % 20 + 30 * rows[:, 1] + 9 * (rows[:, 2] == 3)
    rows[::9, 1] = np.nan
    if framework == "lightgbm":
        model = lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(rows, y, categorical_feature=[2]), 9)
        files = {"1/model.txt": model.model_to_string()}
    else:
        histogram = ensemble.HistGradientBoostingRegressor(max_iter=9, categorical_features=[2])
        model = (histogram if framework == "histogram" else ensemble.RandomForestRegressor(5)).fit(rows, y)
        files = {"1/model.pkl": pickle.dumps(model)}
    rows[::2] += [0.5, 0.05, 0]
    name = forests.load(files, config() + declared)
    tensor = tritonclient.http.InferInput("input__0", list(rows.shape), "FP64").set_data_from_numpy(rows)
    assert_close(forests.client.infer(name, [tensor]).as_numpy("output__0"), model.predict(rows))
    plain = [{"input__0": [None if np.isnan(value) else value for value in row]} for row in rows.tolist()]
    answers = httpx.post(f"http://{forests.server.http}/v2/models/{name}/predict", json=plain, trust_env=False).json()
    assert_close(np.array([answer["output__0"] for answer in answers]), model.predict(rows))
    if not declared:
        rounded = rows.astype(np.float32)
        assert_close(forests.infer(name, rounded)["output__0"], model.predict(rounded))
