"""The backend's model class."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from despina.backend import Array, Context, Names, RowHints, TensorModel, complete_config
from despina_sklearn.files import MLMODEL
from despina_sklearn.predictor import Predictor

# A call costs about the same for one row as for a thousand, so the usual default, 4, would waste most of it.
_MOST_ROWS = 1024
# A sparse result is sent dense, so a wide one gets a smaller batch.
_MOST_VALUES = 1 << 23


class TableModel(TensorModel):
    """A scikit-learn pipeline or an MLflow model."""

    @classmethod
    def can_use_gpu(cls) -> bool:
        return False

    @classmethod
    def describe(cls, context: Context) -> dict[str, Any]:
        for name in context.parameters:
            context.logger.warning("backend 'sklearn' has no parameter '%s', so it has no effect", name)
        predictor = _predictor(context)
        widest = max(abs(math.prod(spec.shape or ())) for spec in (*predictor.inputs, *predictor.outputs))
        rows = max(1, min(_MOST_ROWS, _MOST_VALUES // max(widest, 1)))
        settings = {"default-max-batch-size": str(rows), **context.settings}
        config = complete_config(dataclasses.replace(context, settings=settings), predictor.inputs, predictor.outputs)
        if context.auto_complete and not (context.config["input"] and context.config["output"]):
            _add_optional_inputs(config, predictor)
        return config

    @classmethod
    def describe_names(cls, context: Context) -> Names:
        return Names(labels=_predictor(context).labels)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._predictor = _predictor(context)

    def metadata(self) -> dict[str, Any]:
        plain = {}
        for side in ("input", "output"):
            served = {entry["name"] for entry in self.context.config[side]}
            entries = self._predictor.plain[f"{side}s"]
            plain[f"{side}s"] = {name: entry for name, entry in entries.items() if name in served}
        return {"plain": plain}

    def row_hints(self) -> RowHints:
        # Code such as fillna(X.median()) mixes rows only for values that the server's probe never makes up.
        return RowHints(independent=not self._predictor.doubt, hazard=self._predictor.doubt)

    def run(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Array]:
        return self._predictor.run(inputs, outputs)


def _add_optional_inputs(config: dict[str, Any], predictor: Predictor) -> None:
    """`complete_config` serves an optional input only if the config lists it."""
    listed = {entry["name"] for entry in config["input"]}
    for spec in predictor.inputs:
        if spec.optional and spec.name not in listed:
            data_type = "TYPE_STRING" if spec.datatype == "BYTES" else f"TYPE_{spec.datatype}"
            dims = list(spec.shape or ())[config["max_batch_size"] > 0 :]
            config["input"].append({"name": spec.name, "data_type": data_type, "dims": dims, "optional": True})


def _predictor(context: Context) -> Predictor:
    def load() -> Predictor:
        # Each needs libraries that the other can do without.
        if context.file.name == MLMODEL:
            from despina_sklearn.mlflow_model import MlflowPredictor

            return MlflowPredictor(context)
        from despina_sklearn.estimator import EstimatorPredictor

        return EstimatorPredictor(context)

    return context.shared("predictor", load)
