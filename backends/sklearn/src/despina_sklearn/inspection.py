"""Follows each input column through a fitted pipeline, to the steps whose fitted state shows its type."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction import DictVectorizer, FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, TargetEncoder

from despina.backend import InvalidArgument
from despina_sklearn.columns import Column, of_categories, of_pandas_categories

Origins = list[str | None]
"""For each column that a step takes or gives, the input column that it still is, or None if it has been computed."""

_LIBRARIES = ("sklearn", "xgboost", "lightgbm")
# Their solvers start and stop by the whole batch.
_MIXES_ROWS = ("NMF", "MiniBatchNMF", "IterativeImputer")
# Wrappers that hand their input, as it is, to the fitted estimators in this attribute.
_WRAPPED_IN = {
    "FrozenEstimator": "estimator",
    "TransformedTargetRegressor": "regressor_",
    **dict.fromkeys(("FixedThresholdClassifier", "TunedThresholdClassifierCV", "SelfTrainingClassifier"), "estimator_"),
    **dict.fromkeys(("VotingClassifier", "VotingRegressor", "StackingClassifier", "StackingRegressor"), "estimators_"),
    **dict.fromkeys(("OneVsRestClassifier", "MultiOutputClassifier", "MultiOutputRegressor"), "estimators_"),
}


class Inspection:
    """What the steps of one fitted estimator show about the input columns `names`."""

    def __init__(self, estimator: Any, names: Sequence[str]) -> None:
        self.own_code: list[str] = []
        """The steps that are not a known library's, and so may do anything with a batch."""
        self.mixes_rows: list[str] = []
        self.reads_text = False
        """Whether any step takes documents."""
        self.unlisted: dict[str, str] = {}
        """The columns that need pandas categories which the file does not give, each with the reason."""
        self._shown: dict[str, Column] = {}
        self._hidden: set[str] = set()
        self._indicated: set[str] = set()
        self._missing: dict[str, Any] = {}
        self._hide(self._follow(estimator, list(names)))

    def column(self, name: str) -> Column:
        shown = self._shown.get(name)
        if shown is None:
            if name in self._hidden or name in self._indicated or name in self.unlisted:
                return Column(name, "any")
            return Column(name, "dropped", optional=True)
        if name in self._hidden and shown.kind == "number" and shown.dtype is None:
            return Column(name, "any")  # Unknown code may tell 1 from 1.0.
        if name in self._missing:
            return dataclasses.replace(shown, missing=self._missing[name], nullable=shown.kind != "integer")
        return shown

    def is_hidden(self, name: str) -> bool:
        """Whether the column reaches a step that does not show what it needs."""
        return name in self._hidden

    def doubt(self) -> str:
        """Why one row's answer may depend on another row, or nothing."""
        if self.own_code:
            return f"its own code ({self.own_code[0]}) may mix rows in ways that they would not show"
        return f"its {self.mixes_rows[0]} solves for all of a batch's rows at once" if self.mixes_rows else ""

    def _follow(self, step: Any, origins: Origins) -> Origins:
        """Note what the step shows, and return the origins of its output. Empty if it computes all of that."""
        if step is None or isinstance(step, str):
            return [] if step == "drop" else origins
        kind = type(step)
        if kind.__module__.partition(".")[0] not in _LIBRARIES:
            return self._unknown(kind, origins)
        if kind.__name__ in _MIXES_ROWS:
            self.mixes_rows.append(kind.__name__)
        if isinstance(step, Pipeline):
            for _, inner in step.steps:
                origins = self._follow(inner, origins)
            return origins
        if isinstance(step, ColumnTransformer):
            return self._column_transformer(step, origins)
        if isinstance(step, FeatureUnion):
            for _, inner in step.transformer_list:
                self._hide(self._follow(inner, origins))
        elif wrapped := wrapped_by(step):
            for inner in wrapped:
                self._hide(self._follow(inner, origins))
            if getattr(step, "passthrough", False):
                self._numbers(origins)  # A stack's final estimator gets them too, in one array with the predictions.
            self._follow(getattr(step, "final_estimator_", None), [])
            self._follow(getattr(step, "transformer_", None), [])
        elif isinstance(step, FunctionTransformer) and not isinstance(step.func, np.ufunc):
            return origins if step.func is None else self._unknown(step.func, origins)
        elif isinstance(step, SimpleImputer):
            return self._imputer(step, origins)
        else:
            self._leaf(step, origins)
        return []

    def _leaf(self, step: Any, origins: Origins) -> None:
        library = type(step).__module__.partition(".")[0]
        if isinstance(step, OneHotEncoder | OrdinalEncoder | TargetEncoder):
            for name, categories in zip(origins, step.categories_, strict=False):
                if name is not None:
                    self._show(of_categories(name, categories))
        elif isinstance(step, CountVectorizer | HashingVectorizer):
            if step.input != "content":
                raise InvalidArgument(f"its {type(step).__name__} has input={step.input!r}, so it would open files")
            self.reads_text = True
            for name in filter(None, origins):
                self._show(Column(name, "text", nullable=False))
        elif isinstance(step, DictVectorizer | FeatureHasher):
            self._hide(origins)
        elif getattr(step, "_preprocessor", None) is not None:
            # Histogram boosting keeps its categories in a ColumnTransformer of its own.
            self._numbers(self._column_transformer(step._preprocessor, origins, trusted=True))
        elif library == "sklearn":
            # Other ensembles and selectors turn their input into an array, which a pipeline inside them then reads.
            if (inner := _hidden_steps(step)) is not None:
                self._unknown(type(inner), origins)
            else:
                self._numbers(origins)
        elif any(origins):
            read = _xgboost_categories if library == "xgboost" else _lightgbm_categories
            for index, categories in read(step, len(origins)).items():
                if (name := origins[index]) is None:
                    continue
                if categories is None:
                    self.unlisted[name] = f"{library} did not save them in full"
                else:
                    self._shown[name] = of_pandas_categories(name, categories)
            self._numbers([name for name in origins if name not in self.unlisted])

    def _column_transformer(self, step: Any, origins: Origins, trusted: bool = False) -> Origins:
        """With `trusted`, its functions are scikit-learn's own checks, which change no value."""
        origins = origins or [None] * step.n_features_in_
        passed: dict[int, str | None] = {}
        for label, inner, _ in step.transformers_:
            # No public attribute resolves names, masks, slices and selectors to positions.
            taken = [origins[index] for index in step._transformer_to_input_indices[label]]
            if taken:
                given = taken if trusted and isinstance(inner, FunctionTransformer) else self._follow(inner, taken)
                passed.update(enumerate(given, step.output_indices_[label].start))
        width = max(place.stop for place in step.output_indices_.values())
        return [passed.get(index) for index in range(width)]

    def _imputer(self, step: Any, origins: Origins) -> Origins:
        if not any(origins):
            return []
        if step.strategy in ("mean", "median") or step._fit_dtype.kind == "f":
            self._numbers(origins)
            return []
        for name, fill in zip(origins, step.statistics_, strict=True):
            if name is not None:
                self._missing[name] = step.missing_values if pd.isna(step.missing_values) else np.nan
                if isinstance(fill, str) and step.strategy == "most_frequent":
                    self._show(Column(name, "text"))
        if step.indicator_ is not None:
            # A later step may keep whether a value was missing, and drop the value.
            self._indicated.update(filter(None, (origins[index] for index in step.indicator_.features_)))
        own = getattr(step, "feature_names_in_", [f"x{index}" for index in range(len(origins))])
        by_own_name = dict(zip(own, origins, strict=True))
        return [by_own_name.get(name) for name in step.get_feature_names_out()]

    def _numbers(self, origins: Origins) -> None:
        for name in filter(None, origins):
            self._show(Column(name, "number"))

    def _show(self, column: Column) -> None:
        """Of two steps that take one column, the one with categories knows more."""
        if column.kind == "any":
            self._hidden.add(column.name)
        elif column.name not in self._shown or (column.known and not self._shown[column.name].known):
            self._shown[column.name] = column

    def _hide(self, origins: Origins) -> None:
        self._hidden.update(filter(None, origins))

    def _unknown(self, code: Any, origins: Origins) -> Origins:
        self.own_code.append(getattr(code, "__name__", type(code).__name__))
        self._hide(origins)
        return []


def wrapped_by(step: Any) -> list[Any]:
    """The fitted estimators to which a search, a calibration or another wrapper hands its own input."""
    if not type(step).__module__.startswith("sklearn."):
        return []
    if "best_estimator_" in vars(step):
        return [step.best_estimator_]
    if "calibrated_classifiers_" in vars(step):
        return [each.estimator for each in step.calibrated_classifiers_]
    inner = getattr(step, _WRAPPED_IN.get(type(step).__name__, ""), [])
    return [each for each in (inner if isinstance(inner, list) else [inner]) if not isinstance(each, str)]


def outer_step(estimator: Any, end: int) -> Any:
    """The step that sees the input (`end` is 0) or gives the answer (-1), inside any pipelines and searches."""
    if isinstance(estimator, Pipeline):
        steps = [step for _, step in estimator.steps if step is not None and not isinstance(step, str)]
        return outer_step(steps[end], end)
    if isinstance(estimator, FeatureUnion) and end == 0:
        return outer_step(estimator.transformer_list[0][1], end)
    wrapped = wrapped_by(estimator)
    if wrapped and (end == 0 or "best_estimator_" in vars(estimator)):
        return outer_step(wrapped[0], end)
    return estimator


def _hidden_steps(step: Any) -> Any:
    """A pipeline, or an estimator that is not a known library's, at any depth of the step's parameters. Or None."""
    pending = _parameters(step)
    for inner in pending:
        if isinstance(inner, list | tuple):
            pending += inner
        elif hasattr(inner, "fit"):
            if isinstance(inner, Pipeline) or type(inner).__module__.partition(".")[0] not in _LIBRARIES:
                return inner
            pending += _parameters(inner)
    return None


def _parameters(estimator: Any) -> list[Any]:
    # `get_params` fails for a file from an earlier release, which lacks the newer parameters.
    return [value for name, value in vars(estimator).items() if name == name.strip("_")]


def _xgboost_categories(step: Any, width: int) -> dict[int, list[Any] | None]:
    """By position. XGBoost saves categories from release 3.1, and cuts short those that are not ASCII."""
    booster = step.get_booster()
    places = [index for index, kind in enumerate(booster.feature_types or ()) if kind == "c"]
    if not places or booster.feature_names is None:
        return {}
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    saved = trees.get("gbtree", trees)["model"].get("cats", {}).get("enc") or [{"values": []}] * width
    found: dict[int, list[Any] | None] = {}
    for index in places:
        values, offsets = saved[index]["values"], saved[index].get("offsets")
        if not offsets:
            found[index] = values or None
        elif all(0 <= code < 128 for code in values):
            found[index] = [bytes(values[start:end]).decode() for start, end in itertools.pairwise(offsets)]
        else:
            found[index] = None
    return found


def _lightgbm_categories(step: Any, width: int) -> dict[int, list[Any] | None]:
    """By position. LightGBM lists the categories of all such columns, but the positions of only unordered ones."""
    saved = step.booster_.pandas_categorical or []
    places = sorted(step.booster_.params.get("categorical_column", ()))
    if not saved:
        return {}
    if len(places) == len(saved):
        return dict(zip(places, saved, strict=True))
    return dict.fromkeys(range(width))
