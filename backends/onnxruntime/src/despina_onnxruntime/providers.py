"""Chooses a session's execution providers, and their options, from the device and the config's accelerators."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from despina.backend import ConfigError, Context, suggest
from despina_onnxruntime.runtime import CUDA, has_provider

T = TypeVar("T")
Options = dict[str, str]

CPU = "CPUExecutionProvider"
OPENVINO = "OpenVINOExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)

_NUMBERED = {
    "cudnn_conv_algo_search": ("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
    "arena_extend_strategy": ("kNextPowerOfTwo", "kSameAsRequested"),
}
CUDA_PARAMETERS = (*_NUMBERED, "gpu_mem_limit", "do_copy_in_default_stream")

_FIELD = "optimization.execution_accelerators"
_PRECISIONS = {"FP32": "", "FP16": "trt_fp16_enable", "BF16": "trt_bf16_enable", "INT8": "trt_int8_enable"}
_TENSORRT_NAMES = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}
_TENSORRT_SWITCH_ENDINGS = (
    *("_enable", "_fallback", "_native_calibration_table", "_dump_subgraphs", "_sequential_engine_build"),
    *("_force_timing_cache", "_build_log", "_ep_context_model", "_hw_compatible"),
)
# The runtime reads each of these as an address in its process, and would call or dereference it.
_POINTERS = (
    *("user_compute_stream", "gpu_external_alloc", "gpu_external_free", "gpu_external_empty_cache"),
    *("trt_onnx_bytestream", "trt_external_data_bytestream"),
)


def choose_providers(context: Context) -> dict[str, Options]:
    """In order of preference. The CPU comes last, for the operators that no other provider has."""
    on_gpu = _accelerators(context, "gpu", ("cuda", "tensorrt"))
    on_cpu = _accelerators(context, "cpu", ("openvino",))
    providers: dict[str, Options] = {}
    if context.device.kind == "GPU":
        if "tensorrt" in on_gpu:
            providers[TENSORRT] = _on_device(context, _tensorrt_options(on_gpu["tensorrt"]))
        providers[CUDA] = _on_device(context, _cuda_options(context) | on_gpu.get("cuda", {}))
    elif unused := [*on_gpu, *(key for key in CUDA_PARAMETERS if key in context.parameters)]:
        context.logger.warning("these GPU settings have no effect on a CPU instance: %s", ", ".join(unused))
    if "openvino" in on_cpu:
        if has_provider(OPENVINO):
            providers[OPENVINO] = {"device_type": "CPU"} | on_cpu["openvino"]
        else:
            context.logger.warning("accelerator 'openvino' is not used: it needs the onnxruntime-openvino build")
    return providers | {CPU: {}}


def choice(context: Context, key: str, choices: Sequence[T]) -> T:
    """The one of `choices` that a parameter gives the number of. The default is the first."""
    number = context.parameter(key, 0)
    if not 0 <= number < len(choices):
        message = f"parameter '{key}' is {number} but must be from 0 to {len(choices) - 1}"
        raise ConfigError(message, f"parameters[{key}]")
    return choices[number]


def _accelerators(context: Context, side: str, known: Sequence[str]) -> dict[str, Options]:
    key = f"{side}_execution_accelerator"
    entries = context.config.get("optimization", {}).get("execution_accelerators", {}).get(key, ())
    for index, entry in enumerate(entries):
        if entry["name"] not in known:
            hint = suggest(entry["name"], known) or f"; ONNX Runtime has {' and '.join(known)}"
            message = f"unknown {side.upper()} accelerator '{entry['name']}'{hint}"
            raise ConfigError(message, f"{_FIELD}.{key}[{index}].name")
    return {entry["name"]: dict(entry["parameters"]) for entry in entries}


def _cuda_options(context: Context) -> Options:
    given = context.parameters
    options = {key: choice(context, key, names) for key, names in _NUMBERED.items() if key in given}
    if "gpu_mem_limit" in given:
        options["gpu_mem_limit"] = str(context.parameter("gpu_mem_limit", 0))
    if "do_copy_in_default_stream" in given:
        options["do_copy_in_default_stream"] = str(int(context.parameter("do_copy_in_default_stream", True)))
    return options


def _tensorrt_options(parameters: Mapping[str, str]) -> Options:
    options = {}
    for key, value in parameters.items():
        name = _TENSORRT_NAMES.get(key, key)
        if key == "precision_mode":
            if value.upper() not in _PRECISIONS:
                raise ConfigError(f"precision_mode is {value!r} but must be one of {', '.join(_PRECISIONS)}", _FIELD)
            if switch := _PRECISIONS[value.upper()]:
                options[switch] = "True"
        elif not name.startswith("trt_"):
            hint = suggest(key, ["precision_mode", *_TENSORRT_NAMES])
            raise ConfigError(f"accelerator 'tensorrt' has no parameter '{key}'{hint}", _FIELD)
        elif name.endswith(_TENSORRT_SWITCH_ENDINGS):
            # Configs write "1", which this provider's Python binding does not take.
            options[name] = str(SWITCHES.get(value.lower(), value))
        else:
            options[name] = value
    return options


def _on_device(context: Context, options: Options) -> Options:
    if "device_id" in options:
        raise ConfigError("an accelerator cannot set 'device_id'; list the GPUs in instance_group", _FIELD)
    for key in _POINTERS:
        if key in options:
            raise ConfigError(f"'{key}' is a memory address, which a config cannot give", _FIELD)
    for key in ("enable_cuda_graph", "trt_cuda_graph_enable"):
        if SWITCHES.get(options.get(key, "0").lower()):
            # A replayed graph reads and writes the buffers of the first batch, and would return its results.
            raise ConfigError(f"'{key}' is not supported; set optimization.cuda.graphs instead", _FIELD)
    return options | {"device_id": str(context.device.index)}
