"""Triton's in-process options, and the settings of `despina.Server` that they stand for."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pydantic

from despina_embed.enums import InstanceGroupKind, LogFormat, LogLevel, ModelControlMode, RateLimitMode


@dataclass
class RateLimiterResource:
    """How much there is of a resource on a GPU or, with `device` -1, on each."""

    name: str
    count: int
    device: int


@dataclass
class ModelLoadDeviceLimit:
    kind: InstanceGroupKind
    device: int
    fraction: float


@dataclass(slots=True)
class Options:
    """A server's options. They are checked when it starts."""

    model_repository: str | list[str] = field(default_factory=list)
    server_id: str = "triton"
    model_control_mode: ModelControlMode = ModelControlMode.NONE
    startup_models: list[str] = field(default_factory=list)
    strict_model_config: bool = False
    rate_limiter_mode: RateLimitMode = RateLimitMode.OFF
    rate_limiter_resources: list[RateLimiterResource] = field(default_factory=list)
    pinned_memory_pool_size: int = 1 << 28
    cuda_memory_pool_sizes: dict[int, int] = field(default_factory=dict)
    cache_config: dict[str, dict[str, Any]] = field(default_factory=dict)
    cache_directory: str = "/opt/tritonserver/caches"
    min_supported_compute_capability: float = 6.0
    exit_on_error: bool = True
    strict_readiness: bool = True
    exit_timeout: int = 30
    buffer_manager_thread_count: int = 0
    model_load_thread_count: int = 4
    model_load_retry_count: int = 0
    model_namespacing: bool = False
    enable_peer_access: bool = True
    log_file: str | None = None
    log_info: bool = False
    log_warn: bool = False
    log_error: bool = False
    log_format: LogFormat = LogFormat.DEFAULT
    log_verbose: int = 0
    metrics: bool = True
    gpu_metrics: bool = True
    cpu_metrics: bool = True
    metrics_interval: int = 2000
    backend_directory: str = "/opt/tritonserver/backends"
    repo_agent_directory: str = "/opt/tritonserver/repoagents"
    model_load_device_limits: list[ModelLoadDeviceLimit] = field(default_factory=list)
    backend_configuration: dict[str, dict[str, str]] = field(default_factory=dict)
    host_policies: dict[str, dict[str, str]] = field(default_factory=dict)
    metrics_configuration: dict[str, dict[str, str]] = field(default_factory=dict)
    log_callback: Callable[[LogLevel, str, int, float, str], object] | None = None


_WITHOUT_EFFECT = (
    "pinned_memory_pool_size",
    "buffer_manager_thread_count",
    "enable_peer_access",
    "host_policies",
)
"""These tune only Triton's own pools, threads and limits."""


def check_types(options: Options) -> None:
    """Raise `TypeError` for a field that does not hold what its annotation says."""
    for each in dataclasses.fields(options):
        annotation: Any = each.type
        value = getattr(options, each.name)
        if each.name == "log_verbose" and isinstance(value, bool):
            continue
        try:
            pydantic.TypeAdapter(annotation).validate_python(_as_annotated(each.default, value), strict=True)
        except pydantic.ValidationError as error:
            raise TypeError(f"the option {each.name} is {value!r}: {error.errors()[0]['msg']}") from None


def _as_annotated(default: object, value: object) -> object:
    """Paths count as text, a tuple as a list, and 0 and 1 as switches."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, (list, tuple)):
        return [_as_annotated(None, item) for item in value]
    return bool(value) if isinstance(default, bool) and value in (0, 1) else value


def without_effect(options: Options) -> list[str]:
    """The options that have been changed, and that Despina has no use for."""
    defaults = Options()
    names = [name for name in _WITHOUT_EFFECT if getattr(options, name) != getattr(defaults, name)]
    if any(limit.kind is not InstanceGroupKind.GPU for limit in options.model_load_device_limits):
        names.append("model_load_device_limits")
    # Programs name these folders whether or not they have compiled caches and agents in them.
    for name in ("cache_directory", "repo_agent_directory"):
        if getattr(options, name) != getattr(defaults, name) and os.path.isdir(getattr(options, name)):
            names.append(name)
    return names


def server_settings(options: Options) -> dict[str, Any]:
    """The keyword arguments of `despina.Server`, apart from those of the log."""
    settings: dict[str, Any] = {
        "model_repository": options.model_repository,
        "id": options.server_id,
        "model_control_mode": options.model_control_mode.name.lower(),
        "disable_auto_complete_config": bool(options.strict_model_config),
        "rate_limit": "execution_count" if options.rate_limiter_mode else "off",
        "rate_limit_resource": [
            f"{each.name}:{each.count}" + (f":{each.device}" if each.device >= 0 else "")
            for each in options.rate_limiter_resources
        ],
        "cuda_memory_pool_byte_size": [f"{gpu}:{size}" for gpu, size in options.cuda_memory_pool_sizes.items()],
        "min_supported_compute_capability": options.min_supported_compute_capability,
        "model_load_gpu_limit": [
            f"{limit.device}:{limit.fraction:f}"
            for limit in options.model_load_device_limits
            if limit.kind is InstanceGroupKind.GPU
        ],
        "cache_config": _scoped(options.cache_config),
        "exit_on_error": bool(options.exit_on_error),
        "strict_readiness": bool(options.strict_readiness),
        "exit_timeout_secs": options.exit_timeout,
        "model_load_thread_count": options.model_load_thread_count,
        "model_load_retry_count": options.model_load_retry_count,
        "model_namespacing": bool(options.model_namespacing),
        "allow_gpu_metrics": bool(options.gpu_metrics),
        "allow_cpu_metrics": bool(options.cpu_metrics),
        "metrics_interval_ms": options.metrics_interval,
        "backend_directory": options.backend_directory,
        "backend_config": _scoped(options.backend_configuration),
        "metrics_config": _scoped(options.metrics_configuration),
    }
    if options.model_control_mode is ModelControlMode.EXPLICIT:
        settings["load_model"] = options.startup_models
    if options.model_control_mode is ModelControlMode.POLL:
        settings["repository_poll_secs"] = 0  # The program says when.
    return settings


def log_settings(options: Options) -> dict[str, Any]:
    """Those of the log, with each level as it is given."""
    return {
        "log_file": options.log_file or "",
        "log_verbose": int(options.log_verbose),
        "log_info": bool(options.log_info),
        "log_warning": bool(options.log_warn),
        "log_error": bool(options.log_error),
        "log_format": options.log_format.name,
    }


def _scoped(scopes: dict[str, dict[str, Any]]) -> list[str]:
    return [
        f"{scope},{key}={value}" if scope else f"{key}={value}"
        for scope, pairs in scopes.items()
        for key, value in pairs.items()
    ]
