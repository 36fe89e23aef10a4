"""Turns a config's `parameters` and `optimization`, and `--backend-config`, into a session's options."""

import contextlib
from typing import Any

from despina.backend import ConfigError, Context, InvalidArgument, suggest
from despina_tensorflow.runtime import v1

TAG, SIGNATURE, INIT_OPS, SHARE = "TF_GRAPH_TAG", "TF_SIGNATURE_DEF", "TF_INIT_OPS_FILE", "MAX_SESSION_SHARE_COUNT"

_INTRA, _INTER, _OWN_POOL = "TF_NUM_INTRA_THREADS", "TF_NUM_INTER_THREADS", "TF_USE_PER_SESSION_THREADS"
_PARAMETERS = (TAG, SIGNATURE, INIT_OPS, SHARE, _INTRA, _INTER, _OWN_POOL)
_SETTINGS = ("allow-soft-placement", "gpu-memory-fraction", "version", "allow-pickle", "default-max-batch-size")
_FIELD = "optimization.execution_accelerators"
_IDLE_ACCELERATORS = {
    "tensorrt": "TensorFlow no longer includes TensorRT; convert the model to ONNX for the tensorrt backend",
    "gpu_io": "tensors pass through the host",
}


def warn_of_unused(context: Context) -> None:
    warn = context.logger.warning
    for kind, given, known in [
        ("parameter", context.parameters, _PARAMETERS),
        ("setting", context.settings, _SETTINGS),
    ]:
        for name in sorted(set(given) - set(known)):
            warn("%s '%s' means nothing to the tensorflow backend%s", kind, name, suggest(name, known))
    for name in _accelerators(context):
        if name in _IDLE_ACCELERATORS or context.device.kind == "CPU":
            warn("accelerator '%s' has no effect: %s", name, _IDLE_ACCELERATORS.get(name, "this is a CPU instance"))


def session_config(context: Context) -> Any:
    if context.settings.get("version", "2") != "2":
        raise InvalidArgument("--backend-config tensorflow,version must be 2, which also reads the files of version 1")
    config = v1.ConfigProto(
        allow_soft_placement=_soft_placement(context),
        intra_op_parallelism_threads=count(context, _INTRA) or context.cores,
        inter_op_parallelism_threads=count(context, _INTER) or context.cores,
        # The process's own pool keeps the size that the first model gave it.
        use_per_session_threads=context.parameter(_OWN_POOL, _INTER in context.parameters),
    )
    fraction = _memory_fraction(context)
    config.gpu_options.allow_growth = not fraction
    config.gpu_options.per_process_gpu_memory_fraction = fraction
    if context.device.kind == "CPU":
        config.device_count["GPU"] = 0
    elif "auto_mixed_precision" in _accelerators(context):
        rewrites = config.graph_options.rewrite_options
        rewrites.auto_mixed_precision = rewrites.ON
    level = context.config.get("optimization", {}).get("graph", {}).get("level", 0)
    optimizer = config.graph_options.optimizer_options
    if level < 0:
        optimizer.global_jit_level = optimizer.OFF
    elif level > 0:
        optimizer.global_jit_level = optimizer.ON_1 if level == 1 else optimizer.ON_2
    return config


def count(context: Context, name: str) -> int:
    number = context.parameter(name, 0)
    if not 0 <= number <= 4096:
        raise ConfigError(f"parameter '{name}' is {number} but must be from 0 to 4096", f"parameters[{name}]")
    return number


def _accelerators(context: Context) -> list[str]:
    section = context.config.get("optimization", {}).get("execution_accelerators", {})
    if section.get("cpu_execution_accelerator"):
        raise ConfigError("the tensorflow backend has no CPU accelerators", f"{_FIELD}.cpu_execution_accelerator")
    names = [entry["name"] for entry in section.get("gpu_execution_accelerator", ())]
    known = ("auto_mixed_precision", *_IDLE_ACCELERATORS)
    for index, name in enumerate(names):
        if name not in known:
            message = f"unknown GPU accelerator '{name}'{suggest(name, known)}"
            raise ConfigError(message, f"{_FIELD}.gpu_execution_accelerator[{index}].name")
    return names


def _soft_placement(context: Context) -> bool:
    text = context.settings.get("allow-soft-placement", "true").lower()
    if text not in ("true", "1", "on", "false", "0", "off"):
        raise InvalidArgument(f"--backend-config allow-soft-placement is {text!r} but must be true or false")
    return text in ("true", "1", "on")


def _memory_fraction(context: Context) -> float:
    text = context.settings.get("gpu-memory-fraction", "0")
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise InvalidArgument(f"--backend-config gpu-memory-fraction is {text!r} but must be from 0 to 1")
