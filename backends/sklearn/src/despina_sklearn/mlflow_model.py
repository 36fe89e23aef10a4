"""An MLflow model's folder, served by its signature through MLflow's own `pyfunc` loader."""

import dataclasses
import importlib.util
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from despina.backend import Array, Context, Error, InvalidArgument, TensorSpec, Unavailable
from despina_sklearn.columns import Column
from despina_sklearn.inputs import Frame, groups, in_order
from despina_sklearn.loading import guarded, require_permission
from despina_sklearn.mlflow_signature import Tensor, column_of, json_schema, tensor_of
from despina_sklearn.predictor import Predictor, refusal

_FORESTS = ("mlflow.xgboost", "mlflow.lightgbm")
_UNNAMED_INPUT, _UNNAMED_OUTPUT = "X", "predict"


class MlflowPredictor(Predictor):
    """Serves the folder of an `MLmodel` file. Its inputs are the signature's columns or tensors, and its params."""

    def __init__(self, context: Context) -> None:
        require_permission(context, "belongs to an MLflow model")
        self._model = guarded(context, lambda: _load(context))
        signature = self._model.metadata.signature
        self._loader = self._model.metadata.flavors["python_function"]["loader_module"]
        self.labels = {}
        self.doubt = "" if self._loader in _FORESTS else "its own code may mix rows in ways that they would not show"
        self._takes_documents = False

        entries = signature.inputs.to_dict()
        self._named = signature.inputs.has_input_names()
        inputs = _by_name(entries, _UNNAMED_INPUT, "x")
        self._tensors = [tensor_of(name, entry) for name, entry in inputs.items() if entry["type"] == "tensor"]
        self._columns = [
            column_of(name, entry, optional=not entry.get("required", True))
            for name, entry in inputs.items()
            if entry["type"] != "tensor"
        ]
        if self._loader == "mlflow.sklearn":
            self._inspect_pipeline()
        params = {entry["name"]: entry for entry in (signature.params.to_dict() if signature.params else ())}
        self._params = {
            name: dataclasses.replace(
                column_of(f"params.{name}" if name in inputs else name, entry, optional=True), nullable=False
            )
            for name, entry in params.items()
        }

        outputs = _by_name(signature.outputs.to_dict() if signature.outputs else [], _UNNAMED_OUTPUT, "predict_")
        self._named_outputs = bool(signature.outputs) and signature.outputs.has_input_names()
        self._outputs = [tensor_of(name, entry) for name, entry in outputs.items()]
        self._outputs = self._outputs or [Tensor(_UNNAMED_OUTPUT, "BYTES", (-1, 1), "json")]

        self._has_rows = all(tensor.shape[:1] == (-1,) for tensor in (*self._tensors, *self._outputs))
        self.inputs = [each.spec() for each in self._tensors] + [each.spec() for each in self._columns]
        shape = (-1, 1) if self._has_rows else (1,)
        self.inputs += [TensorSpec(each.name, each.datatype, shape, optional=True) for each in self._params.values()]
        self.outputs = [tensor.spec() for tensor in self._outputs]
        self.plain = self._describe(inputs | {self._params[name].name: params[name] for name in params})

    def _inspect_pipeline(self) -> None:
        # Imported here, since an environment for another flavour need not have scikit-learn.
        from despina_sklearn.inspection import Inspection, outer_step

        estimator = self._model.get_raw_model()
        first = outer_step(estimator, 0)
        names = list(getattr(first, "feature_names_in_", ()))
        inspection = Inspection(estimator, names)
        self.doubt = inspection.doubt()
        self._takes_documents = len(self._columns) == 1 and inspection.reads_text and not names and not self.doubt
        for index, column in enumerate(self._columns):
            if column.name in names and (shown := inspection.column(column.name)).kind in (column.kind, "number"):
                self._columns[index] = dataclasses.replace(column, missing=shown.missing, known=shown.known)

    def _describe(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        inputs: dict[str, Any] = {each.name: {"encoding": each.encoding} for each in self._tensors if each.encoding}
        for column in (*self._columns, *self._params.values()):
            inputs[column.name] = column.plain()
            if column.kind == "any":
                inputs[column.name]["schema"] = json_schema(entries[column.name])
        outputs = {tensor.name: {"encoding": tensor.encoding} for tensor in self._outputs if tensor.encoding}
        return {"inputs": {name: entry for name, entry in inputs.items() if entry}, "outputs": outputs}

    def run(self, tensors: Mapping[str, Array], wanted: Sequence[str]) -> Mapping[str, Array]:
        given = {name: column for name, column in self._params.items() if column.name in tensors}
        data = {each.name for each in self.inputs} - {column.name for column in given.values()}
        if data.isdisjoint(tensors):
            raise InvalidArgument("every field is optional, but it needs at least one")
        values = {name: column.values(tensors[column.name]).tolist() for name, column in given.items()}
        if not self._has_rows:
            return self._results(self._predict(tensors, {name: each[0] for name, each in values.items()}), None)
        parts = []
        # One call has one set of params, so rows that differ in them run apart.
        for rows in groups([map(repr, each) for each in values.values()], len(next(iter(tensors.values())))):
            params = {name: each[rows[0]] for name, each in values.items() if each[rows[0]] is not None}
            result = self._predict({name: tensor[rows] for name, tensor in tensors.items()}, params)
            parts.append((rows, self._results(result, len(rows))))
        return in_order(parts)

    def _predict(self, tensors: Mapping[str, Array], params: dict[str, Any]) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            if self._tensors:
                arrays = {tensor.name: tensor.read(tensors[tensor.name]) for tensor in self._tensors}
                return self._model.predict(arrays if self._named else arrays[_UNNAMED_INPUT], params or None)
            return self._predict_columns(tensors, params)
        except MlflowException as error:
            if error.get_http_status_code() != 400:  # type: ignore[no-untyped-call]
                raise
            # MLflow prints the whole frame before the cause.
            raise InvalidArgument(error.message.rpartition("Error: ")[2][:500]) from None
        except Error:
            raise
        except ValueError as error:
            raise refusal(error, Frame(self._columns).remarks(tensors)) from None

    def _predict_columns(self, tensors: Mapping[str, Array], params: dict[str, Any]) -> Any:
        present = {each.name: _series(each, tensors[each.name]) for each in self._columns if each.name in tensors}
        if self._takes_documents:
            # Given a DataFrame, as MLflow would, a vectorizer reads the column's name as the only document.
            return self._predict_directly(next(iter(present.values())).tolist())
        # MLflow calls a column optional if it had missing values, but a fitted estimator still needs the column.
        if len(present) < len(self._columns) and self._loader not in ("mlflow.sklearn", *_FORESTS):
            try:
                return self._model.predict(pd.DataFrame(present), params or None)
            except (KeyError, ValueError, AttributeError):
                pass
        rows = len(next(iter(present.values())))
        frame = pd.DataFrame(
            {each.name: present[each.name] if each.name in present else each.absent(rows) for each in self._columns}
        )
        # MLflow takes booleans that are all missing for floats, and refuses them.
        lacks_booleans = any(each.kind == "boolean" and frame[each.name].isna().all() for each in self._columns)
        if not self._named:
            frame.columns = pd.RangeIndex(len(self._columns))
        if lacks_booleans and self._loader == "mlflow.sklearn":
            return self._predict_directly(frame)
        return self._model.predict(frame, params or None)

    def _predict_directly(self, rows: Any) -> Any:
        """Call the scikit-learn estimator itself."""
        method = self._model.metadata.flavors["python_function"].get("predict_fn", "predict")
        return getattr(self._model.get_raw_model(), method)(rows)

    def _results(self, result: Any, rows: int | None) -> dict[str, Array]:
        if self._named_outputs:
            if isinstance(result, list):
                result = pd.DataFrame([row.model_dump() if hasattr(row, "model_dump") else row for row in result])
            parts = [self._member(result, index, rows) for index in range(len(self._outputs))]
        elif len(self._outputs) > 1:
            table = pd.DataFrame(result)
            parts = [table.iloc[:, index] for index in range(len(self._outputs))]
        elif isinstance(result, Mapping | str | bytes) or np.isscalar(result):
            parts = [[result]]
        else:
            parts = [result]
        outputs = {tensor.name: tensor.write(part) for tensor, part in zip(self._outputs, parts, strict=True)}
        for name, tensor in outputs.items():
            if rows is not None and len(tensor) != rows:
                raise Error(f"its output '{name}' has {len(tensor)} rows for {rows}")
        return outputs

    def _member(self, result: Any, index: int, rows: int | None) -> Any:
        """One named output, from a DataFrame, a dict or an array."""
        output = self._outputs[index]
        if not isinstance(result, pd.DataFrame | Mapping):
            return result if len(self._outputs) == 1 else np.asarray(result)[:, index]
        if output.name not in result:
            if output.encoding == "json" and rows is not None:
                return [None] * rows
            raise Error(f"it returned no '{output.name}', which its signature has")
        value = result[output.name]
        return [value] if np.isscalar(value) or isinstance(value, Mapping) else value


def _series(column: Column, tensor: Array) -> Any:
    values = column.values(tensor)
    # MLflow checks lists and objects one by one, so they need no common dtype.
    return pd.Series(values, dtype=object) if column.kind == "any" else column.series(values)


def _by_name(entries: Sequence[Mapping[str, Any]], alone: str, prefix: str) -> dict[str, Mapping[str, Any]]:
    """A signature names all of its inputs or none, and likewise its outputs."""
    unnamed = [alone] if len(entries) == 1 else [f"{prefix}{index}" for index in range(len(entries))]
    return {str(entry.get("name", default)): entry for entry, default in zip(entries, unnamed, strict=True)}


def _load(context: Context) -> Any:
    # MLflow reports its use to its makers unless this is set before it is imported.
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    if importlib.util.find_spec("mlflow") is None:
        raise Unavailable(f"{context.file} belongs to an MLflow model, which needs MLflow: pip install mlflow-skinny")
    import mlflow.pyfunc
    from mlflow.models import Model

    folder = str(context.file.parent)
    metadata = Model.load(folder)
    if "python_function" not in (metadata.flavors or {}):
        raise InvalidArgument(f"{context.file} has no python_function flavour, so MLflow cannot predict with it")
    if metadata.signature is None or metadata.signature.inputs is None:
        raise InvalidArgument(
            f"{context.file} has no signature, so nothing says what the model takes; save it again with "
            "input_example=X, or add one with mlflow.models.set_signature(FOLDER, mlflow.models.infer_signature(X, y))"
        )
    return mlflow.pyfunc.load_model(folder)
