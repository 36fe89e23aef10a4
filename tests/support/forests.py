"""Small forests trained by their real frameworks, and a server to load them in."""

import contextlib
import itertools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np
import treelite
import tritonclient.http
import xgboost

from despina.testing import ServerProcess, write_model

FEATURES = 5
CATEGORICAL = 4


def table(seed=0, missing=0.1, rows=300):
    """Rows, and labels for each task. Column 1 is often zero, 2 has few values, and 4 has 40 categories."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, FEATURES)).astype(np.float32)
    x[random.random(rows) < 0.3, 1] = 0
    x[:, 2] = x[:, 2].round(1)
    x[:, CATEGORICAL] = random.integers(0, 40, rows)
    y = np.abs(x[:, 0] + x[:, 1] * x[:, 2] + (x[:, 1] == 0) + 2 * (x[:, CATEGORICAL] % 3 == 0)) + 0.1
    x[random.random(x.shape) < missing] = np.nan
    binary = (y > np.median(y)).astype(int)
    classes = np.digitize(y, np.quantile(y, [0.3, 0.7]))
    return x, {
        "value": y,
        "binary": binary,
        "classes": classes,
        "values": np.c_[y, -y * y],
        "flags": np.c_[binary, y > 1],
    }


@dataclass
class Trained:
    files: dict[str, bytes]
    form: Any
    """Treelite's form of it, for finding its thresholds."""
    predict: Callable
    explain: Callable | None = None
    takes_nan: bool = True


def train_xgboost(task="value", rounds=5, data=None, format="json", categorical=True, **settings):
    x, labels = data or table()

    def matrix(rows, y=None):
        types = ["q"] * CATEGORICAL + ["c" if categorical else "q"]
        return xgboost.DMatrix(rows, y, feature_types=types, enable_categorical=True, nthread=1)

    objective = {"binary": "binary:logistic", "flags": "binary:logistic", "classes": "multi:softprob"}
    defaults = {"objective": objective.get(task, "reg:squarederror"), "max_depth": 4, "nthread": 1}
    defaults |= {"num_class": 3} if task == "classes" else {}
    booster = xgboost.train(defaults | settings, matrix(x, labels[task]), rounds)
    return Trained(
        {f"1/xgboost.{format}": bytes(booster.save_raw(format))},
        treelite.frontend.from_xgboost(booster),
        booster.inplace_predict,
        lambda rows: booster.predict(matrix(rows), pred_contribs=True),
    )


def train_lightgbm(task="value", rounds=5, data=None, categorical=True, **settings):
    x, labels = data or table()
    defaults = {"objective": {"binary": "binary", "classes": "multiclass"}.get(task, "regression")}
    defaults |= {"num_class": 3} if task == "classes" else {}
    defaults |= {"min_data_in_leaf": 3, "min_data_per_group": 2, "cat_smooth": 1, "num_threads": 1, "verbose": -1}
    dataset = lightgbm.Dataset(x, labels[task], categorical_feature=[CATEGORICAL] if categorical else [])
    booster = lightgbm.train(defaults | settings, dataset, rounds)
    return Trained(
        {"1/model.txt": booster.model_to_string().encode()},
        treelite.frontend.from_lightgbm(booster),
        lambda rows: booster.predict(rows, num_threads=1),
        lambda rows: booster.predict(rows, pred_contrib=True, num_threads=1),
    )


def train_sklearn(estimator, task="value", data=None):
    takes_nan = estimator.__sklearn_tags__().input_tags.allow_nan
    x, labels = data or table()
    estimator.set_params(random_state=0).fit(x if takes_nan else np.nan_to_num(x), labels[task])
    content = pickle.dumps(estimator)

    def predict(rows):
        if hasattr(estimator, "score_samples"):
            return -estimator.score_samples(rows)
        scores = getattr(estimator, "predict_proba", estimator.predict)(rows)
        return np.stack(scores, axis=1) if isinstance(scores, list) else scores

    stopped_early = hasattr(estimator, "n_estimators_") and estimator.n_estimators_ < estimator.n_estimators
    form = None if stopped_early else treelite.sklearn.import_model(estimator)
    return Trained({"1/model.pkl": content}, form, predict, takes_nan=takes_nan)


def awkward_rows(trained, seed=0, count=200):
    """Rows whose values are on the model's thresholds, one step to either side, missing, or not a known category."""
    random = np.random.default_rng(seed)
    rows = table(seed + 1, 0.15, count)[0]
    choices = [[0, -0.0, 1e-35, -1e-35, 1e-45, 3e38, -3e38] for _ in range(FEATURES)]
    choices[CATEGORICAL] += [-1, -0.5, 2.5, 40, 64, 1e6]
    for index in range(trained.form.num_tree if trained.form else 0):
        field = trained.form.get_tree_accessor(index).get_field
        numeric = (field("node_type") == 1) & (np.abs(field("threshold")) < 1e38)
        for feature, threshold in zip(
            field("split_index")[numeric], np.float32(field("threshold")[numeric]), strict=True
        ):
            choices[feature] += [threshold, *np.nextafter(threshold, np.float32([-np.inf, np.inf]))]
    for feature, values in enumerate(choices):
        chosen = random.random(count) < 0.6
        rows[chosen, feature] = random.choice(np.float32(values), chosen.sum())
    return rows if trained.takes_nan else np.nan_to_num(rows)


def config(output=None, shap=None, kind="KIND_CPU", **parameters):
    """A config with whichever of the outputs have dims."""
    lines = ['backend: "fil" max_batch_size: 1024', f"instance_group {{ kind: {kind} }}"]
    for name, dims in {"output__0": output, "treeshap_output": shap}.items():
        if dims is not None:
            lines.append(f'output {{ name: "{name}" data_type: TYPE_FP32 dims: {list(dims)} }}')
    lines += [f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}' for key, value in parameters.items()]
    return "\n".join(lines)


class Forests:
    def __init__(self, repository, server, client):
        self.repository, self.server, self.client = repository, server, client
        self._names = (f"forest{number}" for number in itertools.count())

    @classmethod
    @contextlib.contextmanager
    def serve(cls, repository, cache, *flags):
        # With one worker, only the first load that needs it waits for its imports.
        flags = ("--model-control-mode=explicit", "--max-shared-workers=1", *flags)
        with (
            ServerProcess(repository, *flags, env={"DESPINA_CACHE": str(cache)}) as server,
            tritonclient.http.InferenceServerClient(server.http, network_timeout=300) as client,
        ):
            yield cls(repository, server, client)

    def load(self, files, config=None):
        name = write_model(self.repository, next(self._names), config, files).name
        self.client.load_model(name)
        return name

    def infer(self, name, rows):
        tensor = tritonclient.http.InferInput("input__0", list(rows.shape), "FP32").set_data_from_numpy(rows)
        result = self.client.infer(name, [tensor])
        return {output["name"]: result.as_numpy(output["name"]) for output in result.get_response()["outputs"]}

    def predict(self, files, rows, config=None):
        return self.infer(self.load(files, config), rows)["output__0"]


def assert_close(served, expected, tolerance=1e-5):
    """The same numbers in the same order. Frameworks differ over axes of length one."""
    np.testing.assert_allclose(
        served.reshape(len(served), -1), expected.reshape(len(expected), -1), tolerance, tolerance
    )
