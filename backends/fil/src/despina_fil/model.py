"""The backend's model class."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from despina.backend import (
    Array,
    ConfigError,
    Context,
    Feature,
    InvalidArgument,
    Names,
    RowHints,
    TensorModel,
    TensorSpec,
    complete_config,
    numpy_dtype,
)
from despina.backend.cuda import in_own_process
from despina_fil import gpu
from despina_fil.forest import Forest, Predictor
from despina_fil.formats import choose_file, read_model
from despina_fil.options import Options, read_options, review_parameters
from despina_fil.outputs import INPUT, PREDICTION, SHAP, Outputs
from despina_fil.precision import ranking, rounding

# Rows are so cheap that the usual default, 4, would leave most of the gain from batching unused.
_DEFAULT_BATCH_SIZE = "1024"
# With fewer rows than this, waking another thread costs more than it saves.
_ROWS_PER_THREAD = 64


class _Forests(NamedTuple):
    """One file's forest, for each precision of its input."""

    fp32: Forest
    fp64: Forest
    exact: bool
    """Whether FP64 values are compared as they are, and not rounded first."""


class _OnCpu(NamedTuple):
    prepare: Predictor
    predict: Predictor
    explain: Predictor | None

    @classmethod
    def of(cls, forest: Forest, context: Context) -> "_OnCpu":
        explain = forest.explainer(context.cache, context.logger) if _explained(context) else None
        return cls(forest.prepare, forest.predictor(context.cache, context.logger), explain)


class ForestModel(TensorModel):
    @classmethod
    def can_use_gpu(cls) -> bool:
        return gpu.installed()

    @classmethod
    def describe(cls, context: Context) -> dict[str, Any]:
        review_parameters(context)
        options = read_options(context)
        forest = _forests(context, options).fp32
        outputs = Outputs(forest, options, context.config)
        if options.threshold is not None and not outputs.uses_threshold:
            context.logger.warning("parameter 'threshold' has no effect: the output is not a choice of two classes")
        for warning in forest.traits.warnings:
            context.logger.warning("%s", warning)
        explained = _explained(context)
        if explained and not forest.explainable:
            raise ConfigError(
                f"output '{SHAP}' needs to know how much data reached each node, and the file does not say", "output"
            )
        settings = {"default-max-batch-size": _DEFAULT_BATCH_SIZE, **context.settings}
        inputs = [TensorSpec(INPUT, options.datatype, (-1, forest.features))]
        config = complete_config(dataclasses.replace(context, settings=settings), inputs, outputs.specs(explained))
        if context.device.kind == "GPU":
            # nvforest holds the GIL while it predicts, which would stop the other models of the GPU's worker.
            config = in_own_process(config)
        return config | {"default_model_filename": str(choose_file(context.file, options).relative_to(context.path))}

    @classmethod
    def describe_names(cls, context: Context) -> Names:
        options = read_options(context)
        forests = _forests(context, options)
        forest = forests.fp32
        names, categories = forest.traits.feature_names, forest.traits.categories
        if len(names) != forest.features:
            names = [""] * forest.features
        features = [Feature(name, categories.get(column, ())) for column, name in enumerate(names)]
        return Names(
            features={INPUT: features} if any(each.name or each.categories for each in features) else {},
            labels={PREDICTION: Outputs(forest, options, context.config).labels},
            fp64_inputs={INPUT: "exact" if forests.exact else "rounded"},
        )

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._options = options = read_options(context)
        forests = _forests(context, options)
        self._forest = forest = forests.fp32
        self._outputs = Outputs(forest, options, context.config)
        self._on_cpu = {
            np.dtype(np.float32): _OnCpu.of(forests.fp32, context),
            np.dtype(np.float64): _OnCpu.of(forests.fp64, context),
        }
        self._gpu_dtype = numpy_dtype(options.datatype)
        """The config's. The other precision runs on the CPU."""
        self._on_gpu: Predictor | None = None
        if context.device.kind == "GPU":
            source = read_model(choose_file(context.file, options), options)
            if options.datatype == "FP64":
                forest = forests.fp64
                source = ranking(source, context.cache, context.logger) if forests.exact else rounding(source)
            self._on_gpu = gpu.predictor(forest, source, options, context.device.index)
        self._threads = options.threads if options.threads > 0 else context.cores
        self._pool = ThreadPoolExecutor(self._threads, context.instance)
        self.runs_on_any_thread = self._threads == 1 and not _explained(context)

    def row_hints(self) -> RowHints:
        return RowHints(independent=True)

    def run(self, inputs: dict[str, Any], outputs: Sequence[str]) -> dict[str, Array]:
        rows = inputs[INPUT]
        # A config with dims of -1 lets any width through.
        if rows.shape[1] != self._forest.features:
            raise InvalidArgument(
                f"input '{INPUT}' has {rows.shape[1]} features but the forest takes {self._forest.features}"
            )
        on_cpu, on_gpu = self._on_cpu[rows.dtype], self._on_gpu if rows.dtype == self._gpu_dtype else None
        rows = on_cpu.prepare(rows)
        results = {}
        if PREDICTION in outputs:
            if on_gpu is not None and len(rows) > max(self._options.transfer_threshold, 0):
                scores = on_gpu(rows)
            else:
                scores = self._spread(on_cpu.predict, rows)
            results[PREDICTION] = self._outputs.prediction(scores)
        if on_cpu.explain is not None and SHAP in outputs:
            results[SHAP] = self._outputs.explanation(self._spread(on_cpu.explain, rows))
        return results

    def close(self) -> None:
        self._pool.shutdown()

    def _spread(self, function: Predictor, rows: Array) -> Array:
        parts = min(self._threads, len(rows) // _ROWS_PER_THREAD)
        if parts < 2:
            return function(rows)
        return np.concatenate(list(self._pool.map(function, np.array_split(rows, parts))))


def _explained(context: Context) -> bool:
    return any(entry["name"] == SHAP for entry in context.config["output"])


def _forests(context: Context, options: Options) -> _Forests:
    def load() -> _Forests:
        file = choose_file(context.file, options)
        try:
            source = read_model(file, options)
            forest = Forest(source)
            if source.double:
                try:
                    ranked = ranking(source, context.cache, context.logger)
                    return _Forests(forest, forest.variant(ranked, new_thresholds=True), exact=True)
                except ValueError:
                    if options.datatype == "FP64":
                        raise
            return _Forests(forest, forest.variant(rounding(source), new_thresholds=False), exact=False)
        except ValueError as error:
            raise InvalidArgument(f"cannot use {file}: {error}") from None

    return context.shared("forest", load)
