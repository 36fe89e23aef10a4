"""The command line of `despina ray`: that of `despina serve`, divided between the frontend and the replicas."""

import argparse
import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from despina.plugins.commands import CommandLine, parse_flags
from despina.plugins.errors import InvalidArgument, Unsupported, quote
from despina.plugins.repository import is_url
from despina.plugins.settings import HostingSettings, Options, RepositorySettings, flag_of, scoped_pairs

USAGE = """usage: despina ray [PATH ...] [FLAG ...]

Serves models on a running Ray cluster, with this process as their HTTP and gRPC frontend. Every node must see the same
files at each PATH. All flags of `despina serve` apply, but for those that change models while they serve.

  --ray-address=HOST:PORT
      the cluster; the default is $RAY_ADDRESS, else the one on this machine
  --ray-name=NAME
      what the Serve applications' names start with [despina]
  --join
      be one more frontend for the models that another `despina ray` serves
  --placement=[MODEL,]KEY=VALUE (repeatable)
      cpus, gpus           of one replica [from the instance groups]
      memory_mb            memory to reserve for one [0]
      accelerator          Ray's name for the type of GPU, such as A100
      min_replicas         may be 0 [1]
      max_replicas         [8]
      target_requests      open requests and sequences to aim at for each replica [16]
      upscale_delay_secs   how long load must stay above that before replicas are added [10]
      downscale_delay_secs and below it before they are removed [300]
      drain_secs           how long a replica that is removed gets to finish its work [600]
      with                 more models to run in the same replicas, as NAME,NAME"""

FRONTEND_HOOKS = (
    "despina_api_routes",
    "despina_authenticator",
    "despina_endpoints",
    "despina_frontend_pool",
    "despina_ports",
    "despina_routes",
)
"""The hooks that only the frontend has a use for."""

_SCALE_TO_ZERO = "--placement=min_replicas=0 frees a model's resources while it is idle"
# RayFlags that must keep their defaults, each with the reason.
_REFUSED = {
    **dict.fromkeys(("load_on_demand", "model_idle_secs", "model_memory_budget_mb", "pin_model"), _SCALE_TO_ZERO),
    "allow_client_shm": "a model may run on another node than its client",
    "allow_model_upload": "its models are fixed at its start",
    **dict.fromkeys(("kafka_config", "kafka_servers"), "for Kafka, run replicas of `despina serve`"),
    "model_namespacing": "serve each repository under a --ray-name of its own",
    "frontends": "start more frontends with --join",
}
# The core's flags that replicas get. `_replica_options` adds those of plugins.
_CORE_REPLICA_FLAGS = {
    *(field.name for group in (RepositorySettings, HostingSettings) for field in dataclasses.fields(group)),
    *("disable_plugin", "exit_timeout_secs", "log_verbose", "log_info", "log_warning", "log_error", "log_format"),
} - {"load_model", "exit_on_error"}


class RayFlags(NamedTuple):
    """A checked command line. The frontend has all of its `options`, and each replica the `replica_options`."""

    line: CommandLine
    options: Options
    replica_options: dict[str, Any]
    address: str
    name: str
    join: bool
    placement: list[str]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidArgument(message)


def read_flags(arguments: Sequence[str]) -> RayFlags:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--ray-address", default=os.environ.get("RAY_ADDRESS") or "auto")
    parser.add_argument("--ray-name", default="despina")
    parser.add_argument("--join", action="store_true")
    parser.add_argument("--placement", action="append", default=[])
    own, rest = parser.parse_known_args(arguments)
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", own.ray_name):
        raise InvalidArgument(f"--ray-name is {quote(own.ray_name)} but takes up to 64 letters, digits, - and _")
    line = parse_flags(rest)
    _refuse_unsupported(line)
    # A replica starts in another folder.
    line.paths[:] = map(_absolute, line.paths)
    line.values["model_repository"] = list(map(_absolute, line.values.get("model_repository", ())))
    if "backend_directory" in line.values:
        line.values["backend_directory"] = _absolute(line.values["backend_directory"])
    if not (line.paths or line.values["model_repository"]):
        raise InvalidArgument("nothing to serve: give a model repository, a model's folder or a model file")
    options = Options(line.values, line.plugins)
    if options[RepositorySettings].model_control_mode == "poll":
        raise Unsupported(
            "--model-control-mode=poll is not supported on a Ray cluster: its models are fixed at its start"
        )
    tracing = scoped_pairs("--trace-config", options.get("trace_config", ()), "[MODE,]KEY=VALUE")
    if options.get("trace_file", "") or tracing.get("triton", {}).get("file"):
        raise Unsupported("replicas cannot share a trace file; use --trace-config=mode=opentelemetry")
    replica_options = _replica_options(line, options)
    return RayFlags(line, options, replica_options, own.ray_address, own.ray_name, own.join, own.placement)


def _refuse_unsupported(line: CommandLine) -> None:
    """Also drops such a flag where it has its default, since a replica sets some of them itself."""
    groups = [RepositorySettings, *(group for _, group in line.plugins.specs("despina_settings", type))]
    defaults = {field.name: field.default for group in groups for field in dataclasses.fields(group)}
    for name, reason in _REFUSED.items():
        if name in line.values and (value := line.values.pop(name)) != defaults[name]:
            raise Unsupported(f"{flag_of(name)} is {quote(value)}, which a Ray cluster does not support: {reason}")


def _replica_options(line: CommandLine, options: Options) -> dict[str, Any]:
    """A plugin's flags go to the replicas if it has a hook that they use. Other flags, such as keys, stay here."""
    names = set(_CORE_REPLICA_FLAGS)
    for plugin, group in line.plugins.specs("despina_settings", type):
        if set(plugin.hooks) - {*FRONTEND_HOOKS, "despina_commands", "despina_settings"}:
            names.update(field.name for field in dataclasses.fields(group))
    # `Server` opens a port whose `NAME_port` or `allow_NAME` it is given, even one that is off in the frontend.
    ports = {spec.name for spec in line.plugins.collect_items("despina_ports", options=options)}
    numbered = {name.removesuffix("_port") for name in names if name.endswith("_port")}
    ports |= {port for port in numbered if f"allow_{port}" in names}
    names -= {flag for port in ports for flag in (f"{port}_port", f"allow_{port}")}
    # Any log option makes a server write its log, which Ray passes on to this process.
    return {"log_info": True} | {name: value for name, value in line.values.items() if name in names}


def _absolute(path: str) -> str:
    return path if is_url(path) or not path else os.path.abspath(path)
