"""The command line of `despina ray`: that of `despina serve`, divided between the frontend and the replicas."""

import argparse
import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from despina.base.errors import InvalidArgument, Unsupported, quote
from despina.base.settings import flag_of
from despina.builtin.tracing.settings import TraceSettings, read_options
from despina.cli.flags import CommandLine, parse
from despina.engine.settings import HostingSettings, RepositorySettings
from despina.repository.repositories import is_url
from despina.server.options import Options, setting_fields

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

_RESTS = "--placement=min_replicas=0 frees a model's resources while it is idle"
_REFUSED = {
    **dict.fromkeys(("load_on_demand", "model_idle_secs", "model_memory_budget_mb", "pin_model"), _RESTS),
    "allow_client_shm": "a model may run on another node than its client",
    "allow_model_upload": "its models are fixed at its start",
    "model_namespacing": "serve each repository under a --ray-name of its own",
    "frontends": "start more frontends with --join",
}
_FOR_REPLICAS = {
    *(
        field.name
        for group in (RepositorySettings, HostingSettings, TraceSettings)
        for field in dataclasses.fields(group)
    ),
    *("cache_config", "load_in_place", "rate_limit", "rate_limit_resource", "disable_plugin"),
    *("allow_cpu_metrics", "allow_gpu_metrics", "metrics_interval_ms", "metrics_config", "exit_timeout_secs"),
    *("log_verbose", "log_info", "log_warning", "log_error", "log_format"),
} - {"load_model", "exit_on_error"}


class Flags(NamedTuple):
    line: CommandLine
    options: Options
    address: str
    name: str
    join: bool
    placement: list[str]

    @property
    def replica_options(self) -> dict[str, Any]:
        chosen = {name: value for name, value in self.line.values.items() if name in _FOR_REPLICAS}
        # Any log option makes a server write its log, which Ray passes on to this process.
        return {"log_info": True} | chosen


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidArgument(message)


def read_flags(arguments: Sequence[str]) -> Flags:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--ray-address", default=os.environ.get("RAY_ADDRESS") or "auto")
    parser.add_argument("--ray-name", default="despina")
    parser.add_argument("--join", action="store_true")
    parser.add_argument("--placement", action="append", default=[])
    own, rest = parser.parse_known_args(arguments)
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", own.ray_name):
        raise InvalidArgument(f"--ray-name is {quote(own.ray_name)} but takes up to 64 letters, digits, - and _")
    line = parse(rest)
    for name, reason in _REFUSED.items():
        if (value := line.values.pop(name, None)) not in (None, setting_fields(line.plugins)[name].default):
            raise Unsupported(f"{flag_of(name)} is {quote(value)}, which a Ray cluster does not support: {reason}")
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
    if read_options(options[TraceSettings]).file:
        raise Unsupported("replicas cannot share a trace file; use --trace-config=mode=opentelemetry")
    return Flags(line, options, own.ray_address, own.ray_name, own.join, own.placement)


def _absolute(path: str) -> str:
    return path if is_url(path) or not path else os.path.abspath(path)
