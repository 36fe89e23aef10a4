"""What each of the C API's setters does to the options."""

import json
from collections.abc import Callable
from typing import Any

from despina.plugins.errors import InvalidArgument, quote
from despina_embed.enums import InstanceGroupKind, LogFormat, ModelControlMode, RateLimitMode
from despina_embed.options import ModelLoadDeviceLimit, Options, RateLimiterResource

_FIELDS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "BackendDirectory": ("backend_directory", str),
    "BufferManagerThreadCount": ("buffer_manager_thread_count", int),
    "CacheDirectory": ("cache_directory", str),
    "CpuMetrics": ("cpu_metrics", bool),
    "EnablePeerAccess": ("enable_peer_access", bool),
    "ExitOnError": ("exit_on_error", bool),
    "ExitTimeout": ("exit_timeout", int),
    "GpuMetrics": ("gpu_metrics", bool),
    "LogError": ("log_error", bool),
    "LogFile": ("log_file", str),
    "LogFormat": ("log_format", LogFormat),
    "LogInfo": ("log_info", bool),
    "LogVerbose": ("log_verbose", int),
    "LogWarn": ("log_warn", bool),
    "Metrics": ("metrics", bool),
    "MetricsInterval": ("metrics_interval", int),
    "MinSupportedComputeCapability": ("min_supported_compute_capability", float),
    "ModelControlMode": ("model_control_mode", ModelControlMode),
    "ModelLoadRetryCount": ("model_load_retry_count", int),
    "ModelLoadThreadCount": ("model_load_thread_count", int),
    "ModelNamespacing": ("model_namespacing", bool),
    "PinnedMemoryPoolByteSize": ("pinned_memory_pool_size", int),
    "RateLimiterMode": ("rate_limiter_mode", RateLimitMode),
    "RepoAgentDirectory": ("repo_agent_directory", str),
    "ServerId": ("server_id", str),
    "StrictModelConfig": ("strict_model_config", bool),
    "StrictReadiness": ("strict_readiness", bool),
}
"""For each setter of one value, its field and what makes that value."""

_KEYED = {
    "BackendConfig": "backend_configuration",
    "HostPolicy": "host_policies",
    "MetricsConfig": "metrics_configuration",
}


class OptionsBuilder:
    """A `TRITONSERVER_ServerOptions`. Its defaults differ from Python's."""

    def __init__(self) -> None:
        self._repositories: list[str] = []
        self.options = Options(self._repositories, model_control_mode=ModelControlMode.POLL, strict_model_config=True)
        self.options.log_info = self.options.log_warn = self.options.log_error = True
        self.model_config_name = ""

    def set(self, setter: str, values: tuple[Any, ...]) -> None:
        if None in values:
            raise InvalidArgument(f"the option {setter} was given a null argument")
        try:
            self._set(setter, values)
        except ValueError as error:
            raise InvalidArgument(f"the option {setter} cannot be {', '.join(map(quote, values))}: {error}") from None

    def _set(self, setter: str, values: tuple[Any, ...]) -> None:
        options = self.options
        match setter, values:
            case "ModelRepositoryPath", [path]:
                self._repositories.append(path)
            case "StartupModel", [model]:
                options.startup_models.append(model)
            case "ModelConfigName", [name]:
                self.model_config_name = name
            case "CudaMemoryPoolByteSize", [gpu, size]:
                options.cuda_memory_pool_sizes[gpu] = size
            case "RateLimiterResource", [name, count, gpu]:
                options.rate_limiter_resources.append(RateLimiterResource(name, count, gpu))
            case "ModelLoadDeviceLimit", [kind, device, fraction]:
                options.model_load_device_limits.append(ModelLoadDeviceLimit(InstanceGroupKind(kind), device, fraction))
            case "CacheConfig", [cache, text]:
                if not isinstance(settings := json.loads(text), dict):
                    raise ValueError("it takes a JSON object")
                options.cache_config[cache] = settings
            case _, [scope, key, value]:
                getattr(options, _KEYED[setter]).setdefault(scope, {})[key] = value
            case _, [value]:
                field, make = _FIELDS[setter]
                setattr(options, field, make(value))
