"""Which of an estimator's methods are served, and the tensors that their results become."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_outlier_detector, is_regressor

from despina.backend import Array, Error, InvalidArgument, TensorSpec, datatype_of, numpy_dtype
from despina_sklearn.columns import objects
from despina_sklearn.inspection import outer_step


@dataclass(frozen=True)
class Output:
    name: str
    method: str
    datatype: str
    width: int
    """The number of values in a row, or -1 if nothing shows it."""
    target: int | None = None
    """Its place in the result, for a method that returns one array for each target."""
    labels: Sequence[str] = ()

    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, self.datatype, (-1, self.width))

    def tensor(self, result: Any, rows: int) -> Array:
        values = _dense(result if self.target is None else result[self.target])
        if len(values) != rows:
            raise Error(f"its {self.method} returned {len(values)} rows for {rows}")
        if self.datatype != "BYTES":
            cast = values.astype(numpy_dtype(self.datatype), copy=False)
            if cast is not values and cast.dtype.kind != "f" and not np.array_equal(cast, values):
                raise Error(f"its {self.method} returned values that its usual type, {self.datatype}, does not hold")
            return cast.reshape(rows, -1)
        texts = [value if isinstance(value, bytes) else str(value).encode() for value in values.flat]
        return objects(texts).reshape(rows, -1)


def find_outputs(estimator: Any, on_example: Callable[[str], Any]) -> list[Output]:
    """`on_example` calls a method on one made-up row, whose result shows the types and widths."""
    classes = getattr(estimator, "classes_", None)
    outputs = []
    for method in served_methods(estimator):
        result = _example_result(estimator, method, on_example)
        if result is None:
            outputs.append(_unseen(method, classes))
        elif isinstance(result, list) and isinstance(classes, list) and method != "predict":
            for target, (part, own) in enumerate(zip(result, classes, strict=True)):
                width = _dense(part).size
                outputs.append(Output(f"{method}_{target}", method, "FP64", width, target, _labels(own, width)))
        elif method == "predict":
            values = _dense(result)
            typical = classes if isinstance(classes, np.ndarray) and values.dtype == object else values
            # One whole number from a regressor does not show that its other answers are whole.
            regresses = hasattr(estimator, "__sklearn_tags__") and is_regressor(estimator)
            datatype = "FP64" if regresses and values.dtype.kind in "iuO" else _datatype(typical)
            outputs.append(Output(method, method, datatype, values.size))
        else:
            values = _dense(result)
            if _datatype(values) == "BYTES":
                raise InvalidArgument(f"its {method} returns values that are not numbers")
            # With one score for each pair of classes, three classes also have three scores.
            pairs = getattr(outer_step(estimator, -1), "decision_function_shape", "") == "ovo"
            scores = method == "predict_proba" or (method == "decision_function" and not pairs)
            labels = _labels(classes, values.size) if scores else ()
            datatype = "FP32" if values.dtype == np.float32 else "FP64"
            outputs.append(Output(method, method, datatype, values.size, labels=labels))
    return outputs


def served_methods(estimator: Any) -> list[str]:
    def first(*names: str) -> list[str]:
        return [name for name in names if hasattr(estimator, name)][:1]

    if hasattr(estimator, "predict"):
        outliers = hasattr(estimator, "__sklearn_tags__") and is_outlier_detector(estimator)
        return ["predict", *first("predict_proba", "decision_function"), *(first("score_samples") if outliers else ())]
    if methods := first("transform", "score_samples"):
        return methods
    raise InvalidArgument(f"its {type(outer_step(estimator, -1)).__name__} has no predict or transform for new rows")


def _example_result(estimator: Any, method: str, on_example: Callable[[str], Any]) -> Any:
    with contextlib.suppress(Exception):
        return on_example(method)
    # A step of its own refuses the made-up row. The last step may still take a row of numbers.
    with contextlib.suppress(Exception):
        last = outer_step(estimator, -1)
        ones = np.ones((1, last.n_features_in_))
        names = getattr(last, "feature_names_in_", None)
        return getattr(last, method)(ones if names is None else pd.DataFrame(ones, columns=names))
    return None


def _unseen(method: str, classes: Any) -> Output:
    if isinstance(classes, np.ndarray):
        if method == "predict":
            return Output(method, method, _datatype(classes), 1)
        if method == "predict_proba":
            return Output(method, method, "FP64", len(classes), labels=_labels(classes, len(classes)))
    return Output(method, method, "FP64", -1)


def _labels(classes: Any, width: int) -> list[str]:
    return [str(each) for each in classes] if isinstance(classes, np.ndarray) and len(classes) == width else []


def _datatype(values: Array) -> str:
    if values.dtype == object:
        kinds = {"boolean": "BOOL", "integer": "INT64", "floating": "FP64", "mixed-integer-float": "FP64"}
        return kinds.get(pd.api.types.infer_dtype(values.reshape(-1)), "BYTES")
    return datatype_of(values.dtype) if values.dtype.kind in "biuf" else "BYTES"


def _dense(result: Any) -> Array:
    return np.asarray(result.toarray() if hasattr(result, "toarray") else result)
