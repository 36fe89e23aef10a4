"""Parameters, files as people save them, and what is refused."""

import json
import pickle
import re

import joblib
import numpy as np
import pytest
import xgboost
from sklearn import ensemble, linear_model
from support.forests import (
    FEATURES,
    Forests,
    assert_close,
    config,
    table,
    train_lightgbm,
    train_sklearn,
    train_xgboost,
)
from tritonclient.utils import InferenceServerException

ROWS = table(1)[0][:40]
BINARY = train_xgboost("binary")
CLASSES = train_lightgbm("classes")
TWO_COLUMNS = train_sklearn(ensemble.RandomForestClassifier(9), "binary")
JSON = BINARY.files["1/xgboost.json"]
TEXT = CLASSES.files["1/model.txt"]
CHECKPOINT = BINARY.form.serialize_bytes()


@pytest.mark.parametrize(
    ("trained", "dims", "parameters", "expected"),
    [
        (BINARY, [1], {"is_classifier": False}, lambda p: p[:, None]),
        (BINARY, [1], {"is_classifier": True}, lambda p: p[:, None] > 0.5),
        (BINARY, [1], {"output_class": True, "is_classifier": False, "threshold": 0.7}, lambda p: p[:, None] > 0.7),
        (BINARY, [1], {"is_classifier": True, "predict_proba": True}, lambda p: p[:, None]),
        (BINARY, [2], {"is_classifier": True, "predict_proba": True}, lambda p: np.c_[1 - p, p]),
        (CLASSES, [1], {"is_classifier": True}, lambda p: p.argmax(axis=1)[:, None]),
        (CLASSES, [3], {"is_classifier": True, "predict_proba": True}, lambda p: p),
        (TWO_COLUMNS, [1], {"is_classifier": True}, lambda p: p.argmax(axis=1)[:, None]),
        (TWO_COLUMNS, [1], {"is_classifier": True, "threshold": 0.8}, lambda p: p[:, 1:] > 0.8),
        (TWO_COLUMNS, [1], {"predict_proba": True}, lambda p: p[:, 1:]),
        (TWO_COLUMNS, [2], {"predict_proba": True}, lambda p: p),
    ],
)
def test_what_the_output_holds(forests, trained, dims, parameters, expected):
    served = forests.predict(trained.files, ROWS, config(dims, **parameters))
    np.testing.assert_allclose(served, expected(trained.predict(ROWS)).astype(np.float32), atol=1e-6, strict=True)


def test_a_score_on_the_threshold_is_class_zero(forests):
    scores = forests.predict(BINARY.files, ROWS)
    middle = np.sort(scores[:, 0])[20]
    classes = forests.predict(BINARY.files, ROWS, config(is_classifier=True, threshold=middle))
    np.testing.assert_array_equal(classes, scores > middle)


def test_no_config_gives_large_dynamic_batches(forests):
    completed = forests.client.get_model_config(forests.load(CLASSES.files))
    assert (completed["backend"], completed["max_batch_size"]) == ("fil", 1024)
    assert "dynamic_batching" in completed
    tensors = [(tensor["name"], tensor["dims"]) for tensor in completed["input"] + completed["output"]]
    assert tensors == [("input__0", [FEATURES]), ("output__0", [3])]


def test_dims_alone_choose_the_form_of_probabilities(forests):
    partial = config([2], predict_proba=True).replace("max_batch_size: 1024", "")
    assert forests.predict(BINARY.files, ROWS, partial).shape == (len(ROWS), 2)


def test_model_type_chooses_among_files(forests):
    name = forests.load(BINARY.files | CLASSES.files, config(model_type="lightgbm"))
    assert_close(forests.infer(name, ROWS)["output__0"], CLASSES.predict(ROWS))
    assert forests.client.get_model_config(name)["default_model_filename"] == "model.txt"


def test_a_file_is_known_by_its_content(forests):
    assert_close(forests.predict({"1/xgboost.model": JSON}, ROWS, config(model_type="xgboost")), BINARY.predict(ROWS))
    named = config() + ' default_model_filename: "modèle 7.bin"'
    assert_close(forests.predict({"1/modèle 7.bin": TEXT}, ROWS, named), CLASSES.predict(ROWS))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_files_as_windows_saves_them(forests, encoding):
    texts = {
        "1/xgboost.json": (json.dumps(json.loads(JSON), indent=1), BINARY),
        "1/model.txt": (TEXT.decode(), CLASSES),
    }
    for path, (text, trained) in texts.items():
        assert_close(forests.predict({path: text.replace("\n", "\r\n").encode(encoding)}, ROWS), trained.predict(ROWS))


def test_spaces_at_the_ends_of_lines(forests):
    assert_close(forests.predict({"1/model.txt": TEXT.replace(b"\n", b" \t\n")}, ROWS), CLASSES.predict(ROWS))


def test_a_compressed_joblib_file(forests, tmp_path):
    joblib.dump(pickle.loads(TWO_COLUMNS.files["1/model.pkl"]), tmp_path / "dump", compress=3)
    assert_close(forests.predict({"1/model.joblib": tmp_path / "dump"}, ROWS), TWO_COLUMNS.predict(ROWS))


def test_unknown_fields_need_their_parameter(forests):
    files = {"1/xgboost.json": JSON.replace(b'{"learner":{', b'{"learner":{"novelty":1,')}
    with pytest.raises(InferenceServerException, match="set parameter xgboost_allow_unknown_field"):
        forests.load(files)
    assert_close(forests.predict(files, ROWS, config(xgboost_allow_unknown_field=True)), BINARY.predict(ROWS))


def test_parameters_with_no_effect_are_reported(forests):
    forests.load(CLASSES.files, config(algo="ALGO_AUTO", layout="layered", owner="risk", threshold=0.5))
    for name in ("algo", "layout", "owner", "threshold"):
        assert re.search(f"parameter '{name}'.* no effect", forests.server.log)


def test_a_free_width_is_checked_at_each_request(forests):
    name = forests.load(BINARY.files, config([1]) + ' input { name: "input__0" data_type: TYPE_FP32 dims: -1 }')
    with pytest.raises(InferenceServerException, match="has 2 features but the forest takes 5") as refusal:
        forests.infer(name, ROWS[:, :2])
    assert refusal.value.status() == "400"


def altered(field, value):
    model = type(BINARY.form).deserialize_bytes(CHECKPOINT)
    tree = model.get_tree_accessor(0)
    tree.set_field(field, np.full_like(tree.get_field(field), value))
    return {"1/checkpoint.tl": model.serialize_bytes()}


def linear_booster(format):
    booster = xgboost.train({"booster": "gblinear", "nthread": 1}, xgboost.DMatrix(ROWS, ROWS[:, 0] > 0), 1)
    return {"1/xgboost.model": bytes(booster.save_raw(format))}


REFUSED = {
    "did you mean 'predict_proba'": (BINARY.files, config(predict_probs=True)),
    "'is_classifier' is 'maybe'": (BINARY.files, config(is_classifier="maybe")),
    "'threshold' must be a finite": (BINARY.files, config(threshold="nan")),
    "must be one of xgboost, ": (BINARY.files, config(model_type="catboost")),
    "is of type 'xgboost_json'": (BINARY.files, config(model_type="lightgbm")),
    r"'output__0' has shape \[-1,2\] by the config but \[-1,3\]": (CLASSES.files, config([2], predict_proba=True)),
    "model.txt: it is not an XGBoost model": ({"1/model.txt": "notes"}, None),
    "model.txt: the file is cut short": ({"1/model.txt": TEXT[: TEXT.index(b"Tree=3")]}, None),
    "model.txt: the nodes of one": ({"1/model.txt": re.sub(rb"left_child=\S+", b"left_child=0", TEXT)}, None),
    "linear trees": ({"1/model.txt": TEXT.replace(b"is_linear=0", b"is_linear=1")}, None),
    "booster is gblinear": (linear_booster("json"), None),
    "gblinear, which has no trees": (linear_booster("ubj"), None),
    "checkpoint.tl: the checkpoint is cut short": ({"1/checkpoint.tl": CHECKPOINT[:-3]}, None),
    "do not form a tree": (altered("cleft", 0), None),
    "nodes of one of its trees": (altered("cright", 10**6), None),
    "a feature that it does not have": (altered("split_index", FEATURES), None),
    "'category_list' is damaged": (altered("category_list_end", 10**6), None),
    "a threshold is NaN": (altered("threshold", np.nan), None),
    "how much data reached each node": (altered("sum_hess_present", 0), config(shap=[FEATURES + 1])),
    "LinearRegression, not a scikit-learn forest": (
        {"1/model.pkl": pickle.dumps(linear_model.LinearRegression())},
        config(),
    ),
}


@pytest.mark.parametrize("complaint", REFUSED)
def test_refusals_name_their_cause(forests, complaint):
    with pytest.raises(InferenceServerException, match=complaint):
        forests.load(*REFUSED[complaint])


def test_only_the_operator_can_allow_a_pickle(tmp_path, kernel_cache):
    marker = tmp_path / "unpickled"

    class Telltale:
        def __reduce__(self):
            return open, (str(marker), "w")

    (tmp_path / "models").mkdir()
    with Forests.serve(tmp_path / "models", kernel_cache) as forests:
        for path, text in [("1/model.pkl", config(**{"allow-pickle": True})), ("1/xgboost.model", None)]:
            with pytest.raises(InferenceServerException, match="--backend-config=fil,allow-pickle=true"):
                forests.load({path: pickle.dumps(Telltale())}, text)
    assert not marker.exists()
