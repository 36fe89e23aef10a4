"""GPU instances. The tests marked `gpu` need the extra `cu12` or `cu13`."""

from functools import partial

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from support.forests import (
    CATEGORICAL,
    assert_close,
    awkward_rows,
    config,
    train_lightgbm,
    train_sklearn,
    train_xgboost,
)
from support.loader import instance_context

from despina.backend import Device, Unsupported
from despina_fil import gpu
from despina_fil.forest import Forest
from despina_fil.model import ForestModel
from despina_fil.source import Source


@pytest.mark.gpu
@pytest.mark.parametrize(
    "train",
    [
        *(partial(train, task) for train in (train_xgboost, train_lightgbm) for task in ("value", "binary", "classes")),
        partial(train_lightgbm, zero_as_missing=True),
        partial(train_sklearn, RandomForestClassifier(5), "classes"),
    ],
)
@pytest.mark.parametrize("tuning", [{}, {"layout": "layered", "chunk_size": 4, "transfer_threshold": 1}])
def test_predictions(forests, train, tuning):
    trained = train()
    name = forests.load(trained.files, config(kind="KIND_GPU", **tuning))
    for rows in (awkward_rows(trained), awkward_rows(trained, count=1)):
        assert_close(forests.infer(name, rows)["output__0"], trained.predict(rows))


@pytest.mark.gpu
def test_shapley_values(forests):
    trained = train_xgboost()
    rows = awkward_rows(trained)
    served = forests.infer(forests.load(trained.files, config([1], [], kind="KIND_GPU")), rows)
    assert_close(served["treeshap_output"], trained.explain(rows), 1e-4)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [({"task": "values"}, "several targets"), ({"tree_method": "exact", "gamma": 3, "categorical": False}, "pruning")],
)
def test_what_nvforest_cannot_run_is_refused_before_it_is_called(settings, complaint):
    source = Source(train_xgboost(**settings).form)
    with pytest.raises(Unsupported, match=complaint):
        gpu.require(Forest(source), source)


def test_categories_are_brought_into_range_without_changing_an_answer():
    trained = train_xgboost()
    rows = awkward_rows(trained)
    safe = gpu.with_safe_categories(Forest(Source(trained.form)).trees, rows)
    assert 0 <= np.nanmin(safe[:, CATEGORICAL]) < np.nanmax(safe[:, CATEGORICAL]) <= 40
    np.testing.assert_array_equal(trained.predict(safe), trained.predict(rows))


@pytest.mark.parametrize(("kind", "hosting"), [("GPU", {"string_value": "process"}), ("CPU", None)])
def test_a_forest_on_a_gpu_gets_a_process_because_nvforest_holds_the_gil(tmp_path, kind, hosting):
    context = instance_context(ForestModel, tmp_path, train_xgboost().files, config(), device=Device(kind))
    assert context.config["parameters"].get("despina.hosting") == hosting
