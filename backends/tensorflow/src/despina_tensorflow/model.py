"""One instance of a TensorFlow model."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from despina.backend import BFLOAT16, Context, Error, InvalidArgument, RowHints, TensorModel
from despina_tensorflow import options, ports, rows
from despina_tensorflow.loading import Loaded
from despina_tensorflow.runtime import blames_input, plain, tf, v1

_PROBE_MILLISECONDS = 10_000


class TensorFlowModel(TensorModel):
    @classmethod
    def can_use_gpu(cls) -> bool:
        return bool(tf.config.list_physical_devices("GPU"))

    @classmethod
    def describe(cls, context: Context) -> dict[str, Any]:
        options.warn_of_unused(context)
        loaded = Loaded.first(context)
        config = ports.describe(context, loaded.inputs, loaded.outputs)
        config["platform"] = loaded.platform
        if loaded.file != context.file:
            config["default_model_filename"] = loaded.file.name
        return config

    def __init__(self, context: Context) -> None:
        loaded = Loaded.for_instance(context)
        # What a graph claims through `set_shape` is not checked when it runs.
        super().__init__(context, unenforced_shapes=ports.declared_shapes(loaded.outputs))
        self._session = loaded.session
        self._inputs = {name: port.tensor for name, port in loaded.inputs.items()}
        self._outputs = {name: port.tensor for name, port in loaded.outputs.items()}

    def row_hints(self) -> RowHints:
        outputs = [self._outputs[entry["name"]] for entry in self.context.config["output"]]
        takes_text = any(entry["data_type"] == "TYPE_STRING" for entry in self.context.config["input"])
        operators = rows.operators(self._session.graph, outputs)
        limited = functools.partial(self._run, v1.RunOptions(timeout_in_ms=_PROBE_MILLISECONDS))
        return RowHints(
            objection=rows.objection(operators, takes_text),
            doubt=rows.doubt(operators, takes_text),
            hazard=rows.hazard(operators),
            run=limited,
        )

    def run(self, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
        return self._run(None, inputs, outputs)

    def _run(self, run_options: Any, inputs: dict[str, Any], outputs: Sequence[str]) -> Mapping[str, Any]:
        feed = {
            self._inputs[name]: array.view(tf.bfloat16.as_numpy_dtype) if array.dtype == BFLOAT16 else array
            for name, array in inputs.items()
        }
        try:
            results = self._session.run([self._outputs[name] for name in outputs], feed, run_options)
        except (tf.errors.OpError, ValueError) as error:
            raise (InvalidArgument if blames_input(error) else Error)(plain(error)) from None
        return dict(zip(outputs, results, strict=True))
