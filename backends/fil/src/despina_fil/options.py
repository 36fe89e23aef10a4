"""A model's `parameters`, checked."""

import math
from dataclasses import dataclass

from despina.backend import ConfigError, Context, InvalidArgument, suggest
from despina_fil import FILENAMES

_LAYOUTS = ("depth_first", "breadth_first", "layered")
_CHUNK_SIZES = (0, 1, 2, 4, 8, 16, 32)
_GPU_ONLY = ("chunk_size", "layout", "transfer_threshold")
_RETIRED = ("algo", "blocks_per_sm", "storage_type", "threads_per_tree", "use_experimental_optimizations")
_KNOWN = (
    *("cpu_nthread", "is_classifier", "model_type", "output_class", "predict_proba", "threshold"),
    *("use_best_iteration", "xgboost_allow_unknown_field", *_GPU_ONLY, *_RETIRED),
)


@dataclass(frozen=True)
class Options:
    model_type: str
    allow_pickle: bool
    allow_unknown_field: bool
    best_iteration: bool | None
    datatype: str
    """The input's: FP32, unless the config says FP64."""
    classify: bool | None
    probabilities: bool
    threshold: float | None
    threads: int
    layout: str
    chunk_size: int
    transfer_threshold: int


def read_options(context: Context) -> Options:
    parameter = context.parameter
    given = context.parameters.keys()
    wide = any(entry["data_type"] == "TYPE_FP64" for entry in context.config["input"])
    classify = parameter("output_class", parameter("is_classifier", False))
    options = Options(
        model_type=parameter("model_type", "").strip().lower(),
        allow_pickle=_allow_pickle(context),
        allow_unknown_field=parameter("xgboost_allow_unknown_field", False),
        best_iteration=parameter("use_best_iteration", True) if "use_best_iteration" in given else None,
        datatype="FP64" if wide else "FP32",
        classify=classify if given & {"output_class", "is_classifier"} else None,
        probabilities=parameter("predict_proba", False),
        threshold=parameter("threshold", 0.5) if "threshold" in given else None,
        threads=parameter("cpu_nthread", 1),
        layout=parameter("layout", _LAYOUTS[0]).strip().lower(),
        chunk_size=parameter("chunk_size", 0),
        transfer_threshold=parameter("transfer_threshold", 0),
    )
    if options.model_type:
        _one_of("model_type", options.model_type, tuple(FILENAMES))
    if context.device.kind == "GPU":
        _one_of("layout", options.layout, _LAYOUTS)
        _one_of("chunk_size", options.chunk_size, _CHUNK_SIZES)
    if options.threshold is not None and not math.isfinite(options.threshold):
        raise ConfigError("parameter 'threshold' must be a finite number", "parameters[threshold]")
    return options


def review_parameters(context: Context) -> None:
    """Refuse a misspelt parameter, which may have been meant to change answers, and report those with no effect."""
    idle = _RETIRED if context.device.kind == "GPU" else _RETIRED + _GPU_ONLY
    for name in context.parameters:
        if name in idle:
            context.logger.warning("parameter '%s' only tunes speed, and has no effect here", name)
        elif name not in _KNOWN:
            if hint := suggest(name, _KNOWN):
                raise ConfigError(f"backend 'fil' has no parameter '{name}'{hint}", f"parameters[{name}]")
            context.logger.warning("backend 'fil' has no parameter '%s', so it has no effect", name)


def _allow_pickle(context: Context) -> bool:
    text = context.settings.get("allow-pickle", "false").lower()
    if text not in ("true", "false", "1", "0"):
        raise InvalidArgument(f"--backend-config allow-pickle is {text!r} but must be true or false")
    return text in ("true", "1")


def _one_of(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        message = f"parameter '{name}' is {value!r} but must be one of {', '.join(map(str, choices))}"
        raise ConfigError(message, f"parameters[{name}]")
