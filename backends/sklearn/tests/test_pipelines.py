"""A served pipeline answers as it does in scikit-learn."""

import json
import textwrap
from concurrent.futures import ThreadPoolExecutor

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import cluster, decomposition, ensemble, linear_model, mixture, multioutput, neighbors, svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_selector, make_column_transformer
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfVectorizer
from sklearn.impute import IterativeImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import CategoricalNB
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler, TargetEncoder
from support.tables import assert_same, churn_pipeline, customers, dumped, module_from, records
from tritonclient.utils import InferenceServerException

from despina.testing.protocols import ask

FRAME, STAYS = customers()
BINARY = (STAYS == "stays").astype(int)
NUMBERS = np.random.default_rng(1).normal(size=(60, 3))
THREE = NUMBERS.argmax(axis=1)
TAGS = (NUMBERS > 0).astype(int)
SCORED = "predict predict_proba"


def datatypes(tables, name):
    return {entry["name"]: entry["datatype"] for entry in tables.metadata(name)["inputs"]}


@pytest.fixture(scope="module")
def churn(tables):
    pipeline = churn_pipeline().fit(FRAME, STAYS)
    return tables.check(pipeline, FRAME, SCORED), pipeline


def test_mixed_columns_have_their_own_types_and_classes_their_labels(tables, churn):
    name, _ = churn
    types = datatypes(tables, name)
    assert [types[each] for each in ("age", "plan", "region", "member")] == ["FP64", "BYTES", "FP64", "BOOL"]
    assert tables.metadata(name)["properties"]["labels"] == {"predict_proba": ["leaves", "stays"]}
    assert "dynamic_batching" in tables.config(name)


def test_the_plain_route_takes_rows_with_missing_values(tables, churn):
    name, pipeline = churn
    reply = tables.http.post(f"models/{name}/predict", json=records(FRAME))
    assert reply.is_success, reply.text
    assert [row["predict"] for row in reply.json()] == pipeline.predict(FRAME).tolist()


def test_dropped_columns_may_be_left_out(tables, churn):
    name, pipeline = churn
    served = tables.predict(name, records(FRAME.drop(columns=["id", "joined", "note"])))
    assert_same(served["predict_proba"], pipeline.predict_proba(FRAME))


def test_an_unknown_category_is_the_pipelines_to_judge(tables, churn):
    name, pipeline = churn
    new = FRAME[:3].assign(plan="gold")
    assert_same(tables.predict(name, records(new))["predict_proba"], pipeline.predict_proba(new))
    with pytest.raises(InferenceServerException, match=r"\[400\].*field 'region' is 9"):
        tables.predict(name, records(FRAME[:1].assign(region=9)))


@pytest.mark.parametrize(
    ("field", "value", "complaint"),
    [("plan", b"\xff", "not UTF-8"), ("agreed", b"yes", "must be JSON"), ("agreed", b"2", "true, false or null")],
)
def test_a_bad_value_is_refused_by_its_field(tables, churn, field, value, complaint):
    tensors = tables.tensors(churn[0], records(FRAME[:1])) | {field: np.array([[value]], object)}
    with pytest.raises(InferenceServerException, match=rf"\[400\].*field '{field}'.*{complaint}"):
        tables.infer(churn[0], tensors)


def test_a_bad_row_fails_only_its_own_request(tables, churn):
    whole = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
    name, pipeline = tables.load({"model.joblib": dumped(churn[1])}, whole), churn[1]
    rows = records(FRAME[:4].assign(region=[1, 2, 9, 4]))

    def send(row):
        try:
            return tables.predict(name, [row])["predict_proba"]
        except InferenceServerException as error:
            return error.status()

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(send, rows))
    assert answers.pop(2) == "400"
    assert_same(np.concatenate(answers), pipeline.predict_proba(FRAME.iloc[[0, 1, 3]].assign(region=[1, 2, 4])))


def columns(*steps, **options):
    return make_pipeline(make_column_transformer(*steps, **options), LogisticRegression())


ENCODED = FRAME.assign(
    day=FRAME.joined.fillna(FRAME.joined[0]).dt.date,
    large=2**60 + FRAME.region,
    narrow=(FRAME.region / 10).astype(np.float32),
    boxed=FRAME.region.astype(object).where(FRAME.age.notna()),
    none=FRAME.plan.astype(object).where(FRAME.plan.notna(), None),
    zoned=FRAME.joined.fillna(FRAME.joined[0]).dt.tz_localize("Europe/Paris"),
    coded=FRAME.region.astype("category"),
    sentinel=FRAME.plan.replace("pro", "<NA>"),
)


@pytest.mark.parametrize("name", [*ENCODED.columns[len(FRAME.columns) :], "plan", "agreed", "joined"])
def test_each_kind_of_category_keeps_its_identity(tables, name):
    # An encoder that ignores what it does not know turns any wrong conversion into a wrong answer.
    frame = ENCODED[[name]]
    frame = frame.dropna() if name == "joined" else frame
    tables.check(OneHotEncoder(handle_unknown="ignore").fit(frame), frame, "transform")


FILLED = make_pipeline(SimpleImputer(strategy="constant", fill_value="none"), OrdinalEncoder())
FREQUENT = make_pipeline(SimpleImputer(strategy="most_frequent", add_indicator=True), OneHotEncoder())
ON_FRAMES = {
    "text in a column": (columns((TfidfVectorizer(), "note"), (FILLED, ["plan"])), SCORED),
    "one imputer for all": (columns((FREQUENT, ["plan", "region", "agreed"])), SCORED),
    "by position": (columns((StandardScaler(), [3]), (TargetEncoder(), slice(2, 3))), SCORED),
    "by selector": (columns((SimpleImputer(), make_column_selector(dtype_include="number"))), SCORED),
    "passed through": (columns(("passthrough", ["region", "member"]), (FILLED, ["plan"])), SCORED),
    "pandas inside": (
        columns((SimpleImputer(), ["age"]), (clone(FILLED), ["plan"])).set_output(transform="pandas"),
        SCORED,
    ),
    "search": (GridSearchCV(churn_pipeline(), {"logisticregression__C": [0.1, 1]}, cv=2), SCORED),
    "calibrated": (CalibratedClassifierCV(churn_pipeline(svm.LinearSVC()), cv=2), SCORED),
    "threshold": (TunedThresholdClassifierCV(churn_pipeline(), cv=2), SCORED),
    "stacked": (ensemble.StackingClassifier([("a", churn_pipeline()), ("b", "drop")], cv=2), SCORED),
    "margins": (churn_pipeline(svm.LinearSVC()), "predict decision_function"),
    "target": (TransformedTargetRegressor(churn_pipeline(Ridge()), func=np.log1p, inverse_func=np.expm1), "predict"),
    "xgboost": (churn_pipeline(xgboost.XGBClassifier(n_estimators=5, n_jobs=1)), SCORED),
    "lightgbm": (churn_pipeline(lightgbm.LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1)), SCORED),
}


@pytest.mark.parametrize("kind", ON_FRAMES)
def test_pipelines_on_named_columns(tables, kind):
    estimator, outputs = ON_FRAMES[kind]
    name = tables.check(estimator.fit(FRAME, BINARY), FRAME, outputs)
    assert "dynamic_batching" in tables.config(name)


BOOSTERS = {
    "xgboost": xgboost.XGBClassifier(n_estimators=8, n_jobs=1, enable_categorical=True),
    "lightgbm": lightgbm.LGBMClassifier(
        n_estimators=8, n_jobs=1, verbose=-1, min_child_samples=2, min_data_per_group=2
    ),
    "histogram": ensemble.HistGradientBoostingClassifier(max_iter=8, min_samples_leaf=2),
}


@pytest.mark.parametrize("kind", BOOSTERS)
def test_pandas_categories_go_by_value_and_not_by_code(tables, kind):
    frame = FRAME[["age", "plan", "region"]].replace({"équipe": "team", "": "free"})
    frame = frame.astype({"plan": "category", "region": "category"})
    name = tables.check(BOOSTERS[kind].fit(frame, BINARY), frame, SCORED)
    assert datatypes(tables, name) == {"age": "FP64", "plan": "BYTES", "region": "FP64"}


@pytest.mark.parametrize("kind", ["xgboost", "lightgbm"])
def test_categories_that_the_file_lacks_must_be_listed(tables, kind):
    plans = ["pro", "équipe", "basic"]
    frame = FRAME[["age"]].assign(plan=pd.Categorical(FRAME.plan.replace("", "pro"), plans, ordered=kind == "lightgbm"))
    model = BOOSTERS[kind].fit(frame, BINARY)
    assert "list of its categories" in tables.refusal({"model.joblib": dumped(model)})
    tables.check(model, frame, SCORED, {"model.columns.json": json.dumps({"age": "float64", "plan": plans})})


ON_ARRAYS = {
    "one output": (Ridge(), NUMBERS[:, 0], "predict"),
    "three outputs": (Ridge(), NUMBERS * 2, "predict"),
    "whole classes": (LogisticRegression(), THREE * 5 - 3, SCORED),
    "boolean classes": (LogisticRegression(), THREE == 1, SCORED),
    "float classes": (LogisticRegression(), THREE * 2.0, SCORED),
    "object classes": (LogisticRegression(), np.array(["a", "bb", "ç"], object)[THREE], SCORED),
    "date classes": (neighbors.KNeighborsClassifier(), np.datetime64("2024-01-01") + THREE, SCORED),
    "multi-label": (OneVsRestClassifier(LogisticRegression()), TAGS, SCORED),
    "chain": (multioutput.ClassifierChain(LogisticRegression()), TAGS, SCORED),
    "clusters": (make_pipeline(StandardScaler(), cluster.KMeans(3, n_init=1)), None, "predict"),
    "mixture": (mixture.GaussianMixture(2), None, SCORED),
    "outliers": (ensemble.IsolationForest(n_estimators=5), None, "predict decision_function score_samples"),
    "novelty": (neighbors.LocalOutlierFactor(novelty=True), None, "predict decision_function score_samples"),
    "density": (neighbors.KernelDensity(), None, "score_samples"),
    "projection": (make_union(decomposition.PCA(2), FunctionTransformer(np.exp)), None, "transform"),
    "in place": (make_pipeline(StandardScaler(copy=False), linear_model.SGDClassifier("log_loss")), THREE, SCORED),
    "lightgbm": (lightgbm.LGBMRegressor(n_estimators=3, n_jobs=1, verbose=-1), NUMBERS[:, 0], "predict"),
}


@pytest.mark.parametrize("kind", ON_ARRAYS)
def test_estimators_on_arrays(tables, kind):
    estimator, targets, outputs = ON_ARRAYS[kind]
    name = tables.check(estimator.fit(NUMBERS.copy(), targets), NUMBERS, outputs)
    assert datatypes(tables, name) == {"X": "FP64"}


def test_an_array_of_text_and_numbers(tables):
    array = FRAME[["age", "plan", "region"]].to_numpy()
    pipeline = columns((SimpleImputer(), [0]), (OneHotEncoder(handle_unknown="ignore"), [1, 2])).fit(array, STAYS)
    name = tables.check(pipeline, array, SCORED)
    with pytest.raises(InferenceServerException, match="field 'X' has '3' at 2, not a number"):
        tables.predict(name, [{"X": [30, "pro", "3"]}])


def test_each_target_has_its_own_scores(tables):
    targets = np.column_stack([np.array(["a", "b", "c"])[THREE], np.where(TAGS[:, 0], "yes", "no")])
    model = multioutput.MultiOutputClassifier(LogisticRegression()).fit(NUMBERS, targets)
    name = tables.load_estimator(model)
    served = tables.infer(name, {"X": NUMBERS})
    assert_same(served["predict"], model.predict(NUMBERS))
    for target, expected in enumerate(model.predict_proba(NUMBERS)):
        assert_same(served[f"predict_proba_{target}"], expected)
    assert tables.metadata(name)["properties"]["labels"]["predict_proba_1"] == ["no", "yes"]


def test_scores_of_pairs_of_classes_have_no_labels(tables):
    model = svm.SVC(decision_function_shape="ovo").fit(NUMBERS, np.array(["a", "b", "c"])[THREE])
    assert "labels" not in tables.metadata(tables.check(model, NUMBERS, "predict decision_function"))["properties"]


def test_lists_of_texts_and_of_dicts(tables):
    texts = [*FRAME.note[:20], "", "<NA>"]
    tables.check(make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(FRAME.note, STAYS), texts, SCORED)
    tables.check(make_union(CountVectorizer(), HashingVectorizer(n_features=8)).fit(texts), texts, "transform")
    dicts = records(FRAME[["region", "note"]])
    tables.check(make_pipeline(DictVectorizer(), LogisticRegression()).fit(dicts, STAYS), dicts, SCORED)


def test_a_wide_sparse_result_gets_a_small_batch(tables):
    assert tables.config(tables.load_estimator(HashingVectorizer()))["max_batch_size"] == 8


def test_a_solver_that_mixes_rows_is_not_batched(tables):
    name = tables.load_estimator(make_pipeline(decomposition.NMF(2, max_iter=2000), Ridge()).fit(abs(NUMBERS), THREE))
    assert "dynamic_batching" not in tables.config(name)


STEPS = textwrap.dedent("""
    import numpy as np
    from sklearn.base import BaseEstimator, RegressorMixin, TransformerMixin

    def spelt(frame):
        return frame.assign(region=frame.region.astype(str), plan=frame.plan.str.upper(), age=np.log1p(frame.age))

    def weekday(frame):
        return frame.assign(joined=frame.joined.dt.weekday + frame.joined.fillna("2024-01-01").astype("int64") / 1e16)

    def filled(frame):
        return frame.fillna(frame.median())

    def lowered(texts):
        return [text.lower() for text in texts]

    def halved(array):
        return array / 2

    class Ratio(TransformerMixin, BaseEstimator):
        def fit(self, X, y=None):
            return self

        def transform(self, X):
            return np.column_stack([X.age.fillna(0) / X.region, X.iloc[:, -1]])

    class Excess(BaseEstimator):
        def fit(self, X, y=None):
            self.n_features_in_ = X.shape[1]
            return self

        def predict(self, X):
            return np.array([max(0, row[0] - 1) for row in X])

    class ExcessRegressor(RegressorMixin, Excess):
        pass
""")


@pytest.fixture
def steps(tmp_path):
    with module_from(tmp_path, "steps", STEPS) as module:
        yield module


def test_own_code_gets_each_value_as_it_was_sent(tables, steps):
    frame = FRAME[["age", "plan", "region"]]
    rest = columns((SimpleImputer(), ["age"]), (OneHotEncoder(handle_unknown="ignore"), ["plan", "region"]))
    pipeline = make_pipeline(FunctionTransformer(steps.spelt), rest).fit(frame, STAYS)
    name = tables.check(pipeline, frame, SCORED, {"steps.py": STEPS})
    # In one column with a missing value, the other row's 2 would become "2.0".
    rows = [{"age": 30, "plan": "pro", "region": 2}, {"age": 30, "plan": "pro", "region": None}]
    assert_same(tables.predict(name, rows)["predict_proba"][:1], pipeline.predict_proba(pd.DataFrame(rows[:1])))


def test_dates_need_declaring_and_the_error_says_how(tables, steps):
    frame = FRAME[["joined"]]
    pipeline = make_pipeline(FunctionTransformer(steps.weekday), SimpleImputer(), Ridge()).fit(frame, BINARY)
    with pytest.raises(InferenceServerException, match=r"\[400\].*types of 'joined'.*model\.columns\.json"):
        tables.predict(tables.load_estimator(pipeline, {"steps.py": STEPS}), records(frame[:1]))
    files = {"steps.py": STEPS, "model.columns.json": frame.dtypes.astype(str).to_json()}
    name = tables.check(pipeline, frame, "predict", files)
    for text, complaint in [("01/02/2024", "ISO 8601"), ("now", "ISO 8601"), ("2024-01-01T00:00Z", "time zone")]:
        with pytest.raises(InferenceServerException, match=rf"\[400\].*field 'joined'.*{complaint}"):
            tables.predict(name, [{"joined": text}])


def test_a_step_that_records_no_columns_needs_them_declared(tables, steps):
    frame = FRAME[["age", "region", "member"]]
    pipeline = make_pipeline(steps.Ratio(), LogisticRegression()).fit(frame, STAYS)
    files = {"model.joblib": dumped(pipeline), "steps.py": STEPS}
    assert 'to_json("model.columns.json")' in tables.refusal(files)
    assert "no pandas dtype" in tables.refusal(files | {"model.columns.json": '{"age": "flaot"}'})
    name = tables.check(pipeline, frame, SCORED, files | {"model.columns.json": frame.dtypes.astype(str).to_json()})
    assert datatypes(tables, name) == {"age": "FP64", "region": "INT64", "member": "BOOL"}


def test_own_code_before_texts_and_arrays(tables, steps):
    texts = FRAME.note.str.upper().tolist()
    pipeline = make_pipeline(FunctionTransformer(steps.lowered), CountVectorizer(lowercase=False), Ridge())
    tables.check(pipeline.fit(texts, BINARY), texts, "predict", {"steps.py": STEPS})
    pipeline = make_pipeline(FunctionTransformer(steps.halved), Ridge()).fit(NUMBERS, THREE)
    tables.check(pipeline, NUMBERS, "predict", {"steps.py": STEPS})
    name = tables.check(pipeline, NUMBERS, "predict", {"steps.py": STEPS, "model.columns.json": "3"})
    assert datatypes(tables, name) == {"X": "FP64"}


def test_own_code_never_sees_another_clients_rows(tables, steps):
    frame = FRAME[["age", "region"]]
    pipeline = make_pipeline(FunctionTransformer(steps.filled), Ridge()).fit(frame, BINARY)
    files = {"steps.py": STEPS, "model.columns.json": frame.dtypes.astype(str).to_json()}
    name, pairs = tables.load_estimator(pipeline, files), [frame.iloc[[2, row]] for row in range(3, 19)]
    assert "dynamic_batching" not in tables.config(name)
    questions = [(tables.tensors(name, records(pair)), ()) for pair in pairs]
    for pair, answer in zip(pairs, ask(tables.server, "grpc", name, questions), strict=True):
        assert_same(answer["predict"], pipeline.predict(pair))


def test_own_code_deep_inside_an_ensemble_is_not_batched(tables, steps):
    inner = TransformedTargetRegressor(make_pipeline(FunctionTransformer(steps.halved), Ridge()))
    bagged = ensemble.BaggingRegressor(inner, n_estimators=2).fit(NUMBERS, THREE)
    name = tables.load({"model.joblib": dumped(bagged), "steps.py": STEPS})
    assert "dynamic_batching" not in tables.config(name)


def test_an_answer_is_not_rounded_to_the_type_of_the_first(tables, steps):
    def answer(estimator):
        name = tables.load({"model.joblib": dumped(estimator.fit(NUMBERS)), "steps.py": STEPS})
        return tables.http.post(f"models/{name}/predict", json={"X": [2.5, 0, 0]})

    assert answer(steps.ExcessRegressor()).json() == {"predict": 1.5}
    assert "INT64, does not hold" in answer(steps.Excess()).json()["error"]


def test_two_models_keep_their_own_modules_of_one_name(tables, steps):
    pipeline = make_pipeline(FunctionTransformer(steps.halved), Ridge()).fit(NUMBERS, THREE)
    sources = {divisor: STEPS.replace("array / 2", f"array / {divisor}") for divisor in (2, 4)}
    names = {divisor: tables.load_estimator(pipeline, {"steps.py": source}) for divisor, source in sources.items()}
    for divisor, name in names.items():
        served = tables.predict(name, [{"X": row} for row in NUMBERS.tolist()])
        assert_same(served["predict"], pipeline[-1].predict(NUMBERS / divisor))


TABLE = pd.DataFrame(NUMBERS, columns=["a", "b", "c"])


@pytest.mark.parametrize("rows", [NUMBERS, TABLE], ids=["array", "frame"])
def test_a_model_that_takes_only_fp32_is_served_in_that(tables, rows):
    rows = rows.astype(np.float32)
    name = tables.check(make_pipeline(StandardScaler(), cluster.KMeans(3, random_state=0)).fit(rows), rows, "predict")
    assert set(datatypes(tables, name).values()) == {"FP32"}


def test_a_stacks_final_estimator_gets_the_columns_that_are_passed_through(tables):
    base = make_pipeline(make_column_transformer((StandardScaler(), ["a"])), Ridge())
    stack = ensemble.StackingRegressor([("base", base)], Ridge(), passthrough=True, cv=2)
    tables.check(stack.fit(TABLE, NUMBERS.sum(axis=1)), TABLE, "predict")


def test_a_column_of_which_only_its_absence_is_used(tables):
    rows = TABLE.assign(b=TABLE.b.where(TABLE.c > 0), plan=pd.Series(["free", "pro"] * 30, dtype=object))
    imputer = SimpleImputer(strategy="most_frequent", add_indicator=True).set_output(transform="pandas")
    pipeline = make_pipeline(imputer, make_column_transformer((StandardScaler(), ["a", "missingindicator_b"])), Ridge())
    tables.check(pipeline.fit(rows, TABLE.c), rows, "predict")


def test_requests_to_an_iterative_imputer_are_not_joined(tables):
    name = tables.check(make_pipeline(IterativeImputer(), Ridge()).fit(NUMBERS, THREE), NUMBERS, "predict")
    assert "dynamic_batching" not in tables.config(name)


def test_an_unknown_code_is_the_clients_fault(tables):
    name = tables.check(CategoricalNB().fit(TAGS, THREE), TAGS, SCORED)
    assert tables.http.post(f"models/{name}/predict", json=[[5, 0, 0]]).status_code == 400
