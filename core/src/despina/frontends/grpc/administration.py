"""The methods of the inference service that are not inference. Each maps a message to its answer's fields."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from despina.config import to_message
from despina.frontends.control import load_arguments, refuse_repository, unloads_dependents
from despina.frontends.gate import AdmissionController
from despina.frontends.gateway import server_metadata
from despina.protocol.protobuf_infer import read_values

Fields = dict[str, Any]
Answer = Callable[[Any], Awaitable[Fields | None]]


def methods(gate: AdmissionController) -> dict[str, tuple[str, Answer]]:
    """By name, each with its access group."""
    call = gate.gateway.call

    async def server_live(message: Any) -> Fields:
        return {"live": True}

    async def server_ready(message: Any) -> Fields:
        return {"ready": await call("ready")}

    async def model_ready(message: Any) -> Fields:
        return {"ready": bool(message.name) and await call("ready", message.name, message.version)}

    async def server(message: Any) -> Fields:
        return server_metadata(gate.name)

    async def model_metadata(message: Any) -> Fields:
        metadata = await call("metadata", message.name, message.version)
        properties = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in metadata.get("properties", {}).items()
        }
        return {**metadata, "properties": properties}

    async def model_config(message: Any) -> Fields:
        return {"config": to_message(await call("config", message.name, message.version))}

    async def statistics(message: Any) -> Fields:
        return {"model_stats": await call("statistics", message.name, message.version)}

    async def index(message: Any) -> Fields:
        refuse_repository(message.repository_name)
        return {"models": await call("index", message.ready)}

    async def load(message: Any) -> None:
        refuse_repository(message.repository_name)
        await call("load", message.model_name, *load_arguments(read_values(message.parameters)))

    async def unload(message: Any) -> None:
        refuse_repository(message.repository_name)
        await call("unload", message.model_name, unloads_dependents(read_values(message.parameters)))

    async def register_system(message: Any) -> None:
        await call("register_system", message.name, message.key, message.offset, message.byte_size)

    async def register_cuda(message: Any) -> None:
        await call("register_cuda", message.name, message.raw_handle.hex(), message.device_id, message.byte_size)

    def regions(kind: str) -> Answer:
        async def status(message: Any) -> Fields:
            return {"regions": {region["name"]: region for region in await call("regions", kind, message.name)}}

        return status

    async def trace(message: Any) -> Fields:
        changes = {key: _trace_value(key, list(message.settings[key].value)) for key in message.settings}
        settings = await call("trace_settings", message.model_name, changes or None)
        return {"settings": {key: {"value": [it] if isinstance(it, str) else it} for key, it in settings.items()}}

    async def logging(message: Any) -> Fields:
        settings = await call("log_settings", read_values(message.settings) or None)
        fields = {bool: "bool_param", int: "uint32_param", str: "string_param"}
        return {"settings": {key: {fields[type(value)]: value} for key, value in settings.items()}}

    return {
        "ServerLive": ("health", server_live),
        "ServerReady": ("health", server_ready),
        "ModelReady": ("health", model_ready),
        "ServerMetadata": ("metadata", server),
        "ModelMetadata": ("metadata", model_metadata),
        "ModelConfig": ("model-config", model_config),
        "ModelStatistics": ("statistics", statistics),
        "RepositoryIndex": ("model-repository", index),
        "RepositoryModelLoad": ("model-repository", load),
        "RepositoryModelUnload": ("model-repository", unload),
        "SystemSharedMemoryStatus": ("shared-memory", regions("system")),
        "SystemSharedMemoryRegister": ("shared-memory", register_system),
        "SystemSharedMemoryUnregister": ("shared-memory", lambda message: call("unregister", "system", message.name)),
        "CudaSharedMemoryStatus": ("shared-memory", regions("cuda")),
        "CudaSharedMemoryRegister": ("shared-memory", register_cuda),
        "CudaSharedMemoryUnregister": ("shared-memory", lambda message: call("unregister", "cuda", message.name)),
        "TraceSetting": ("trace", trace),
        "LogSettings": ("logging", logging),
    }


def _trace_value(key: str, values: list[str]) -> Any:
    """As HTTP writes it: no value clears a setting, and only the level is a list."""
    return (values if key == "trace_level" or len(values) > 1 else values[0]) if values else None
