"""`despina sagemaker`: what a container runs when SageMaker starts it. It reads the variables of Triton's image."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from despina.builtin.sagemaker.settings import PREFIX, SERVER_VARIABLES
from despina.plugins.commands import CommandLine, parse_flags, serve
from despina.plugins.errors import InvalidArgument, quote, suggest
from despina.plugins.repository import models_at
from despina.plugins.settings import SWITCHES

_USAGE = f"""usage: despina sagemaker [PATH] [FLAG ...]

Runs `despina serve` as SageMaker expects: with its port alone, and on the model in PATH [/opt/ml/model]. With
SAGEMAKER_MULTI_MODEL=true it starts with no model, and SageMaker loads them. It reads the {PREFIX}*
variables of Triton's image. Flags override those, and are the ones of `despina serve`."""

_DEFAULTS = (
    "--allow-sagemaker=true",
    "--allow-http=false",
    "--allow-grpc=false",
    "--allow-metrics=false",
    "--model-control-mode=explicit",
    # The archives of a multi-model endpoint often give their ensembles' steps the same names.
    "--model-namespacing=true",
    # SageMaker does not change the files of a loaded model.
    "--load-in-place=*",
    # SIGKILL follows SIGTERM after 30 s, and closing the models can take 9 more than this.
    "--exit-timeout-secs=20",
)
_FLAG_OF = {
    "SAGEMAKER_BIND_TO_PORT": "--sagemaker-port=",
    "SAGEMAKER_SAFE_PORT_RANGE": "--sagemaker-safe-port-range=",
    PREFIX + "THREAD_COUNT": "--sagemaker-thread-count=",
    PREFIX + "OVERRIDE_PING_MODE": "--sagemaker-ping-mode=",
    PREFIX + "ALLOW_GRPC": "--allow-grpc=",
    PREFIX + "ALLOW_METRICS": "--allow-metrics=",
    PREFIX + "GRPC_PORT": "--grpc-port=",
    PREFIX + "METRICS_PORT": "--metrics-port=",
    PREFIX + "LOG_VERBOSE": "--log-verbose=",
    PREFIX + "LOG_INFO": "--log-info=",
    PREFIX + "LOG_WARNING": "--log-warning=",
    PREFIX + "LOG_ERROR": "--log-error=",
    PREFIX + "BUFFER_MANAGER_THREAD_COUNT": "--buffer-manager-thread-count=",
    # Despite its name, Triton's image passes it on as it is.
    PREFIX + "DISABLE_MODEL_NAMESPACING": "--model-namespacing=",
    PREFIX + "SHM_DEFAULT_BYTE_SIZE": "--backend-config=python,shm-default-byte-size=",
    PREFIX + "SHM_GROWTH_BYTE_SIZE": "--backend-config=python,shm-growth-byte-size=",
    PREFIX + "TENSORFLOW_VERSION": "--backend-config=tensorflow,version=",
}
_MORE_FLAGS = PREFIX + "ADDITIONAL_ARGS"
_KNOWN = (*_FLAG_OF, _MORE_FLAGS, *(PREFIX + name for name in SERVER_VARIABLES))


def main(arguments: list[str]) -> int:
    if "--help" in arguments or "-h" in arguments:
        print(_USAGE)
        return 0
    variables = {name: value for name, value in os.environ.items() if value}
    flags = [flag + variables[name] for name, flag in _FLAG_OF.items() if name in variables]
    line = parse_flags([*_DEFAULTS, *flags, *variables.get(_MORE_FLAGS, "").split(), *arguments])
    for name in sorted(variables):
        if name.startswith(PREFIX) and name not in _KNOWN:
            line.warnings.append(f"{name} has no effect on Despina, and is ignored{suggest(name, _KNOWN)}")
    if not _is_multi_model(variables):
        _load_one_model(line, variables)
        return serve("sagemaker", line)
    # One model in trouble must not get the whole container replaced.
    line.values.setdefault("sagemaker_ping_mode", variables.get(PREFIX + "PING_MODE", "live"))
    with tempfile.TemporaryDirectory(prefix="despina-no-models-") as empty:
        line.values.setdefault("model_repository", [empty])
        return serve("sagemaker", line)


def _is_multi_model(variables: Mapping[str, str]) -> bool:
    value = variables.get("SAGEMAKER_MULTI_MODEL", "false")
    if value.lower() not in SWITCHES:
        raise InvalidArgument(f"SAGEMAKER_MULTI_MODEL is {quote(value)} but takes true or false")
    return SWITCHES[value.lower()]


def _load_one_model(line: CommandLine, variables: Mapping[str, str]) -> None:
    if len(line.paths) > 1:
        raise InvalidArgument("give one PATH; --model-repository adds further repositories")
    line.paths[:] = line.paths or ["/opt/ml/model"]
    path, variable = line.paths[0], PREFIX + "DEFAULT_MODEL_NAME"
    names = [source.name for source in models_at(Path(path), shorthand=True)]
    name = line.values.get("sagemaker_default_model") or variables.get(variable)
    if not names:
        raise InvalidArgument(f"{path} holds no model; the archive needs a folder such as NAME/1/model.onnx")
    if name is None and len(names) > 1:
        raise InvalidArgument(f"{path} holds several models ({', '.join(names)}); set {variable} to the one to invoke")
    if name is not None and name not in names:
        raise InvalidArgument(f"{variable} is {quote(name)}, but {path} holds only {', '.join(names)}")
    line.values["sagemaker_default_model"] = name = name or names[0]
    loaded = line.values.get("load_model", [])
    if line.values["model_control_mode"] == "explicit" and "*" not in loaded:
        line.values["load_model"] = [name, *loaded]
