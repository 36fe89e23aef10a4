"""Reads a pickled scikit-learn forest, and puts right what treelite's importer gets wrong."""

from pathlib import Path
from typing import Any

import numpy as np
import treelite

from despina.backend import Array, Unavailable
from despina_fil.source import Source, Traits


def read_sklearn(file: Path) -> Source:
    try:
        import joblib  # type: ignore[import-untyped, unused-ignore]
        import sklearn  # noqa: F401
    except ImportError:
        raise Unavailable(f"{file} is a pickle, which needs scikit-learn: pip install scikit-learn") from None
    # joblib also reads plain pickles.
    estimator = joblib.load(file)
    kind = type(estimator)
    if not kind.__module__.startswith("sklearn.ensemble"):
        raise ValueError(
            f"it holds a {kind.__module__}.{kind.__name__}, not a scikit-learn forest; "
            "for XGBoost or LightGBM, write the model with its save_model()"
        )
    if hasattr(estimator, "estimators_"):
        # After early stopping there are fewer, and treelite would read past the last.
        estimator.n_estimators = len(estimator.estimators_)
    categories = _encode_categories(estimator)
    known = _known_categories(estimator)
    # Treelite casts a category of NaN, which no split names, to an integer.
    with np.errstate(invalid="ignore"):
        model = treelite.sklearn.import_model(estimator)
    if getattr(estimator, "loss", None) == "exponential":
        model.get_header_accessor().set_field("sigmoid_alpha", np.array([2], np.float32))

    def prepare(rows: Array) -> Array:
        rows = rows.copy()
        for column, categories in known.items():
            rows[~np.isin(rows[:, column], categories), column] = np.nan
        return rows

    classes = getattr(estimator, "classes_", [])
    traits = Traits(
        feature_names=list(getattr(estimator, "feature_names_in_", ())),
        categories=categories,
        # With several targets, it is a list of arrays.
        classes=[each.tolist() for each in (classes if isinstance(classes, list) else [classes])],
        # An isolation forest's `predict` calls a row an outlier from here on.
        threshold=-getattr(estimator, "offset_", -0.5),
    )
    return Source(model, prepare if known else None, double=hasattr(estimator, "is_categorical_"), traits=traits)


def _known_categories(estimator: Any) -> dict[int, Array]:
    """Histogram boosting treats a category that it did not see in training as missing."""
    if getattr(estimator, "is_categorical_", None) is None:
        return {}
    return dict(zip(np.flatnonzero(estimator.is_categorical_).tolist(), _encoder(estimator).categories_, strict=True))


def _encoder(estimator: Any) -> Any:
    # No public attribute has the categories; treelite reads the same one.
    return estimator._preprocessor.named_transformers_["encoder"]


def _encode_categories(estimator: Any) -> dict[int, list[Any]]:
    """Trees take whole numbers that FP32 holds. Put codes in the place of other categories, and return those."""
    encoded = {}
    for index, (column, categories) in enumerate(_known_categories(estimator).items()):
        # None and NaN, which is not equal to itself, come last.
        values = [value for value in categories.tolist() if value is not None and value == value]
        if all(not isinstance(value, str) and value % 1 == 0 and 0 <= value <= 2**24 for value in values):
            _encoder(estimator).categories_[index] = categories.astype(np.float64)
        else:
            encoded[column] = values
            _encoder(estimator).categories_[index] = np.arange(len(categories), dtype=np.float64)
    return encoded
