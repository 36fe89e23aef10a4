"""The config's parameters and the `--backend-config` keys, read and checked."""

from dataclasses import dataclass

from despina.backend import ConfigError, Context, InvalidArgument, suggest

_STRATEGY = "execution_context_allocation_strategy"
_PARAMETERS = (_STRATEGY, "enable_multi_device", "multi_device_gpus", "multi_device_per_rank_engines")
_IDLE_SETTINGS = {
    "execution-policy": "every instance has a thread of its own",
    "coalesce-request-input": "a batch is always copied in one piece",
}
_SETTINGS = ("plugins", "version-compatible", "allow-pickle", "default-max-batch-size", *_IDLE_SETTINGS)


@dataclass(frozen=True)
class Options:
    gpus: tuple[int, ...]
    """The instance's device, or one for each rank of a multi-device engine."""
    multi_device: bool
    per_rank_engines: bool
    scratch_for_all_profiles: bool
    plugins: tuple[str, ...]
    version_compatible: bool
    dla_core: int | None

    @classmethod
    def read(cls, context: Context) -> "Options":
        strategy = context.parameter(_STRATEGY, "STATIC")
        if strategy not in ("STATIC", "ON_PROFILE_CHANGE"):
            message = f"parameter '{_STRATEGY}' is '{strategy}' but must be STATIC or ON_PROFILE_CHANGE"
            raise ConfigError(message, f"parameters[{_STRATEGY}]")
        compatible = context.settings.get("version-compatible", "false").lower()
        if compatible not in ("true", "1", "on", "false", "0", "off"):
            raise InvalidArgument(f"--backend-config version-compatible is '{compatible}' but must be true or false")
        secondary = context.group.get("secondary_devices", ())
        if len(secondary) > 1:
            raise ConfigError("an instance can use only one of secondary_devices", "instance_group")
        multi_device = context.parameter("enable_multi_device", False)
        return cls(
            gpus=_ranks(context) if multi_device else _own_gpu(context),
            multi_device=multi_device,
            per_rank_engines=multi_device and context.parameter("multi_device_per_rank_engines", False),
            scratch_for_all_profiles=strategy == "STATIC",
            plugins=tuple(filter(None, map(str.strip, context.settings.get("plugins", "").split(";")))),
            version_compatible=compatible in ("true", "1", "on"),
            dla_core=secondary[0]["device_id"] if secondary else None,
        )


def _own_gpu(context: Context) -> tuple[int, ...]:
    if context.device.kind != "GPU":
        message = f"TensorRT runs only on a GPU, but an instance is KIND_{context.device.kind}; use KIND_GPU"
        raise ConfigError(message, "instance_group")
    return (context.device.index,)


def _ranks(context: Context) -> tuple[int, ...]:
    if context.device.kind != "MODEL":
        raise ConfigError("enable_multi_device needs instance_group [{ kind: KIND_MODEL }]", "instance_group")
    text = context.parameter("multi_device_gpus", "")
    parts = [part.strip() for part in text.split(",")]
    if not all(map(str.isdecimal, parts)) or not 2 <= len(set(map(int, parts))) == len(parts):
        message = f"parameter 'multi_device_gpus' is '{text}' but must list two or more different GPUs, as in '0,1'"
        raise ConfigError(message, "parameters[multi_device_gpus]")
    return tuple(map(int, parts))


def warn_of_unused(context: Context) -> None:
    warn = context.logger.warning
    for name in context.parameters:
        if name not in _PARAMETERS:
            warn("parameter '%s' means nothing to the tensorrt backend%s", name, suggest(name, _PARAMETERS))
        elif name.startswith("multi_device") and not context.parameter("enable_multi_device", False):
            warn("parameter '%s' has no effect without enable_multi_device", name)
    for name in context.settings:
        if name in _IDLE_SETTINGS:
            warn("--backend-config %s has no effect: %s", name, _IDLE_SETTINGS[name])
        elif name not in _SETTINGS:
            warn("--backend-config %s means nothing to the tensorrt backend%s", name, suggest(name, _SETTINGS))
