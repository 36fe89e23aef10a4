"""Turns a config's `parameters` and `optimization`, and `--backend-config`, into session and run options."""

import re
import threading
from collections.abc import Mapping
from typing import Any

from despina.backend import ConfigError, Context, InvalidArgument, suggest
from despina.backend.cuda import wants_graphs
from despina_onnxruntime import quantised
from despina_onnxruntime.failures import plain
from despina_onnxruntime.providers import CUDA_PARAMETERS, SWITCHES, choice
from despina_onnxruntime.runtime import ort

TRAINING = "allow_training_mode"

_INTRA, _INTER = "intra_op_thread_count", "inter_op_thread_count"
_GLOBAL_POOL = "enable-global-threadpool"
SHRINKAGE = "memory.enable_memory_arena_shrinkage"
_SESSION_SWITCHES = {
    "session.use_device_allocator_for_initializers": False,
    "session.intra_op.allow_spinning": True,
    "session.inter_op.allow_spinning": True,
    # Threads that spin on after a run would take cores from the server's loop and from other models.
    "session.force_spinning_stop": True,
}
_PARAMETERS = (
    *(_INTRA, _INTER, SHRINKAGE, "execution_mode", "enable_mem_arena", "enable_mem_pattern"),
    TRAINING,
    quantised.EXACT,
    *_SESSION_SWITCHES,
    *CUDA_PARAMETERS,
)
_SETTINGS = (_INTRA, _INTER, _GLOBAL_POOL, "allow-pickle", "default-max-batch-size")
_LEVELS = {-1: "ORT_ENABLE_BASIC", 0: "ORT_ENABLE_ALL", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
_FATAL_ONLY = 4


def session_options(context: Context) -> Any:
    _warn_of_unknown(context, "parameter", context.parameters, _PARAMETERS)
    _warn_of_unknown(context, "--backend-config key", context.settings, _SETTINGS)
    options = ort.SessionOptions()
    # What goes wrong is raised, and the server reports it.
    options.log_severity_level = _FATAL_ONLY
    options.graph_optimization_level = _graph_level(context)
    modes = (ort.ExecutionMode.ORT_SEQUENTIAL, ort.ExecutionMode.ORT_PARALLEL)
    options.execution_mode = choice(context, "execution_mode", modes)
    options.enable_cpu_mem_arena = context.parameter("enable_mem_arena", True)
    options.enable_mem_pattern = context.parameter("enable_mem_pattern", True)
    for key, default in _SESSION_SWITCHES.items():
        options.add_session_config_entry(key, str(int(context.parameter(key, default))))
    if _global_pool.applies(context):
        options.use_per_session_threads = False
        for key in sorted({_INTRA, _INTER} & context.parameters.keys()):
            context.logger.warning("parameter '%s' has no effect with %s", key, _GLOBAL_POOL)
    else:
        options.intra_op_num_threads = _threads(context, _INTRA)
        options.inter_op_num_threads = _threads(context, _INTER)
    exact = context.parameter(quantised.EXACT, context.device.kind != "GPU")
    options.add_session_config_entry(quantised.EXACT, str(int(exact)))
    _register_operators(context, options)
    return options


def run_options(context: Context, *, graph: int = -1, waits: bool = True) -> Any:
    """`graph` is the number of the CUDA graph that a run captures or replays, and -1 is none.

    Unless it `waits`, a run returns while the GPU is still at work.
    """
    options = ort.RunOptions()
    if not waits:
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    if wants_graphs(context):
        options.add_run_config_entry("gpu_graph_id", str(graph))
    # A refused request is answered with the error, and must not also write to stderr.
    options.log_severity_level = _FATAL_ONLY
    if arenas := _arenas_to_shrink(context):
        if wants_graphs(context):
            message = f"parameter '{SHRINKAGE}' would free the memory that CUDA graphs use"
            raise ConfigError(message, f"parameters[{SHRINKAGE}]")
        options.add_run_config_entry(SHRINKAGE, ";".join(arenas))
    return options


class _GlobalPool:
    """A process can make its pool only once, and from then on every session must use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._exists = False

    def applies(self, context: Context) -> bool:
        text = context.settings.get(_GLOBAL_POOL, "0")
        if text.lower() not in SWITCHES:
            raise InvalidArgument(f"--backend-config {_GLOBAL_POOL} is {text!r} but must be true or false")
        with self._lock:
            if SWITCHES[text.lower()] and not self._exists:
                sizes = [_thread_setting(context, key) or context.cores for key in (_INTRA, _INTER)]
                ort.set_global_thread_pool_sizes(*sizes)
                self._exists = True
            return self._exists


_global_pool = _GlobalPool()


def _thread_setting(context: Context, key: str) -> int:
    text = context.settings.get(key, "0")
    if not text.isdecimal():
        raise InvalidArgument(f"--backend-config {key} is {text!r} but must be a whole number")
    return int(text)


def _threads(context: Context, key: str) -> int:
    count = context.parameter(key, _thread_setting(context, key))
    if count < 0:
        raise ConfigError(f"parameter '{key}' is {count} but must be 0 or more", f"parameters[{key}]")
    return count or context.cores


def _graph_level(context: Context) -> Any:
    level = context.config.get("optimization", {}).get("graph", {}).get("level", 0)
    if level not in _LEVELS:
        message = f"graph level is {level} but must be 0 (all optimizations), -1 (basic), 1 (extended) or 2 (none)"
        raise ConfigError(message, "optimization.graph.level")
    return getattr(ort.GraphOptimizationLevel, _LEVELS[level])


def _register_operators(context: Context, options: Any) -> None:
    for library in context.operator_libraries:
        try:
            options.register_custom_ops_library(library)
        except Exception as error:
            message = f"operator library '{library}' cannot be loaded: {plain(error)}"
            raise ConfigError(message, "model_operations.op_library_filename") from None


def _arenas_to_shrink(context: Context) -> list[str]:
    """Naming an arena that the session lacks would fail every run, so each instance keeps only its own."""
    text = context.parameter(SHRINKAGE, "")
    arenas = [arena.strip() for arena in text.split(";") if arena.strip()]
    if not all(re.fullmatch(r"(cpu|gpu):\d+", arena) for arena in arenas):
        message = f"parameter '{SHRINKAGE}' is {text!r} but must list devices, as in 'cpu:0;gpu:0'"
        raise ConfigError(message, f"parameters[{SHRINKAGE}]")
    own = ["cpu:0"] if context.parameter("enable_mem_arena", True) else []
    if context.device.kind == "GPU":
        own.append(f"gpu:{context.device.index}")
    kept = [arena for arena in own if arena in arenas]
    if arenas and not kept:
        context.logger.warning("parameter '%s' names no arena that this instance has", SHRINKAGE)
    return kept


def _warn_of_unknown(context: Context, kind: str, given: Mapping[str, str], known: tuple[str, ...]) -> None:
    for key in given:
        if key not in known:
            context.logger.warning("%s '%s' means nothing to ONNX Runtime%s", kind, key, suggest(key, known))
