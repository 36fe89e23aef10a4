"""A fitted scikit-learn estimator or pipeline, as tensors in and tensors out."""

import contextlib
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction import DictVectorizer, FeatureHasher
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from despina.backend import Array, Context, Error, InvalidArgument, suggest
from despina_sklearn.columns import Column
from despina_sklearn.declared import how_to_declare, read_declared, with_declared_type
from despina_sklearn.files import columns_file
from despina_sklearn.inputs import Documents, Frame, Inputs, Matrix, in_order
from despina_sklearn.inspection import Inspection, outer_step
from despina_sklearn.loading import load_estimator
from despina_sklearn.outputs import find_outputs, served_methods
from despina_sklearn.predictor import Predictor, refusal


class EstimatorPredictor(Predictor):
    """Serves the object in a joblib, pickle or skops file."""

    def __init__(self, context: Context) -> None:
        self._estimator = estimator = load_estimator(context)
        self._columns_file = columns_file(context.file)
        try:
            _check_usable(estimator)
            self._inputs, inspection = _find_inputs(estimator, self._columns_file)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                # Nothing records that a step was fitted on FP32, but KMeans and NMF then take nothing else.
                if not self._takes(self._inputs) and self._takes(narrow := self._inputs.in_fp32()):
                    self._inputs = narrow
                self._outputs = {output.name: output for output in find_outputs(estimator, self._on_example)}
        except InvalidArgument as error:
            raise InvalidArgument(f"cannot serve {context.file}: {error.message}") from None
        self._untyped = [column.name for column in self._inputs.columns if column.kind == "any"]
        self.inputs = self._inputs.specs()
        self.outputs = [output.spec() for output in self._outputs.values()]
        self.labels = {name: output.labels for name, output in self._outputs.items() if output.labels}
        texts = {spec.name: {"encoding": "text"} for spec in self.outputs if spec.datatype == "BYTES"}
        self.plain = {"inputs": self._inputs.plain(), "outputs": texts}
        self.doubt = inspection.doubt()

    def run(self, tensors: Mapping[str, Array], wanted: Sequence[str]) -> Mapping[str, Array]:
        outputs = [self._outputs[name] for name in wanted]
        parts = []
        for rows, forms in self._inputs.parts(tensors):
            try:
                results = self._call(forms, {output.method for output in outputs})
            except Exception as error:
                raise self._explain(error, tensors) from None
            parts.append((rows, {each.name: each.tensor(results[each.method], len(rows)) for each in outputs}))
        return in_order(parts)

    def _takes(self, inputs: Inputs) -> bool:
        """Whether the estimator answers a made-up row of these."""
        try:
            ((_, forms),) = inputs.parts(inputs.example())
            self._call(forms, served_methods(self._estimator)[:1])
        except Exception:
            return False
        return True

    def _on_example(self, method: str) -> Any:
        ((_, forms),) = self._inputs.parts(self._inputs.example())
        return self._call(forms, [method])[method]

    def _call(self, forms: Sequence[Any], methods: Collection[str]) -> dict[str, Any]:
        """The results for the first form of the rows that the estimator takes, or else the first form's error."""
        try:
            return self._results(forms[0], methods)
        except Exception:
            for rows in forms[1:]:
                with contextlib.suppress(Exception):
                    return self._results(rows, methods)
            raise

    def _results(self, rows: Any, methods: Collection[str]) -> dict[str, Any]:
        last = self._estimator
        if len(methods) > 1 and type(last) is Pipeline:
            # The steps before the last run once for all the methods.
            *steps, last = (step for _, step in last.steps)
            for step in steps:
                if step is not None and not isinstance(step, str):
                    rows = step.transform(rows)
        # A step may write to its input.
        return {method: getattr(last, method)(rows.copy() if len(methods) > 1 else rows) for method in methods}

    def _explain(self, error: Exception, tensors: Mapping[str, Array]) -> Exception:
        remarks = self._inputs.remarks(tensors)
        if self._untyped and isinstance(self._inputs, Frame):
            names = ", ".join(f"'{name}'" for name in self._untyped[:5])
            remarks.append(
                f"the file does not show the types of {names}, so they were passed on as sent; "
                f"if the model needs others, such as dates, {how_to_declare(self._columns_file)}"
            )
        # An unknown code is a bad index. A value of the wrong type may show as a missing attribute or key too.
        faults = (ValueError, TypeError, AttributeError, LookupError) if self._untyped else (ValueError, IndexError)
        return refusal(error, remarks) if isinstance(error, faults) and not isinstance(error, Error) else error


def _check_usable(estimator: Any) -> None:
    kind = type(estimator)
    if kind.__name__ == "Booster":
        raise InvalidArgument("it holds a Booster; write that with its save_model(), for the backend 'fil'")
    if not any(hasattr(estimator, method) for method in ("fit", "predict")):
        raise InvalidArgument(f"it holds a {kind.__module__}.{kind.__name__}, not a scikit-learn estimator")
    if kind.__module__.startswith("sklearn.") and type(outer_step(estimator, -1)).__module__.startswith("sklearn."):
        try:
            check_is_fitted(estimator)
        except NotFittedError:
            raise InvalidArgument(f"its {kind.__name__} has not been fitted") from None


def _find_inputs(estimator: Any, file: Path) -> tuple[Inputs, Inspection]:
    declared = read_declared(file)
    first = outer_step(estimator, 0)
    width = getattr(first, "n_features_in_", 0)
    names = [str(name) for name in getattr(first, "feature_names_in_", ())]
    if names == [f"Column_{index}" for index in range(width)]:
        names = []  # LightGBM's own, for an array.
    if names or isinstance(declared, dict):
        if declared is not None and not isinstance(declared, dict):
            raise InvalidArgument(f"it was fitted on named columns, so {file.name} must give their types by name")
        return _frame(estimator, names, declared or {}, file)
    if isinstance(declared, int):
        if width not in (0, declared):
            raise InvalidArgument(f"{file.name} says {declared} columns, but it was fitted on {width}")
        return Matrix([Column(f"x{index}", "number") for index in range(declared)]), Inspection(estimator, [])
    if width and declared is None:
        names = [f"x{index}" for index in range(width)]
        inspection = Inspection(estimator, names)
        return Matrix([inspection.column(name) for name in names]), inspection
    inspection = Inspection(estimator, ["text"])
    if isinstance(first, DictVectorizer | FeatureHasher):
        return Documents([Column(Matrix.NAME, "any")]), inspection
    texts = Documents([Column("text", "text", nullable=False)])
    if declared == "text" or inspection.column("text").kind == "text":
        return texts, inspection
    if inspection.reads_text and _takes_texts(first):
        return texts, inspection
    raise InvalidArgument(
        f"its first step, {type(first).__name__}, does not record what it was fitted on; {how_to_declare(file)}. "
        'For an array of numbers, that file holds the number of columns, and for a list of strings, "text" in quotes'
    )


def _takes_texts(step: Any) -> bool:
    """Whether a step of unknown code turns texts into as many texts, and so does not pick them out of a table."""
    ((_, forms),) = Documents([column := Column("text", "text")]).parts({"text": column.example_tensor().repeat(2)})
    for texts in forms:
        with contextlib.suppress(Exception):
            return [isinstance(text, str) for text in step.transform(texts)] == [True, True]
    return False


def _frame(estimator: Any, names: list[str], declared: dict[str, Any], file: Path) -> tuple[Inputs, Inspection]:
    names = names or list(declared)
    for name in declared:
        if name not in names:
            raise InvalidArgument(f"{file.name} has a column '{name}' that it was not fitted on{suggest(name, names)}")
    inspection = Inspection(estimator, names)
    columns = []
    for name in names:
        column = inspection.column(name)
        if name in inspection.unlisted and declared.get(name, "category") == "category":
            raise InvalidArgument(
                f"column '{name}' may need pandas categories, but {inspection.unlisted[name]}; {how_to_declare(file)}, "
                'and in that file replace each "category" with the list of its categories'
            )
        if name in declared:
            try:
                column = with_declared_type(column, declared[name], inspection.is_hidden(name))
            except InvalidArgument as error:
                raise InvalidArgument(f"in {file.name}, {error.message}") from None
        columns.append(column)
    return Frame(columns), inspection
