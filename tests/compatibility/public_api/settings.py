"""Facts about what operators write: commands, flags, model parameters and environment variables."""

import argparse
import dataclasses
import pkgutil
import re
from unittest import mock

from compatibility.public_api.packages import ROOT, extensions

from despina import cli
from despina.builtin.metrics import settings as metrics
from despina.builtin.padding.lengths import DEFAULT_WASTE
from despina.builtin.padding.plugin import DEFAULT_WAIT_MS
from despina.builtin.padding.tensors import PAD, TRIM
from despina.builtin.sequences.batcher import DEFAULT_BACKLOG
from despina.builtin.tracing import settings as tracing
from despina.cli import flags
from despina.discovery.manager import BUILT_IN
from despina.engine.models.config_checks import ModelParameters
from despina.plugins import CommandSpec
from despina.server.options import setting_fields
from despina.server.plugins import load_plugins

_PRIVATE_VARIABLES = {"DESPINA_WORKER"}  # From the server to its own child.


def in_source(pattern, *folders):
    files = (file for folder in folders for file in ROOT.glob(f"{folder}/src/**/*.py"))
    return {found for file in files for found in re.findall(pattern, file.read_text(encoding="utf-8"))}


def setting_facts():
    facts = _serve()
    added = [command for plugin in extensions(".plugin") for command in getattr(plugin, "despina_commands", list)()]
    added += [
        command
        for plugin, command in load_plugins().specs("despina_commands", CommandSpec)
        if plugin.origin == BUILT_IN
    ]
    for command in (*cli._OWN.values(), *added):
        facts[f"command {command.name}"] = ""
        if command.name not in ("serve", "sagemaker"):  # These two have the settings as their flags.
            facts |= _flags_of(command)
    defaults = ModelParameters.read({"parameters": {}}, load_plugins())
    facts |= {f"parameter despina.{name}": _default(value) for name, value in vars(defaults).items()}
    claimed = load_plugins().collect_items("despina_config_fields")
    facts |= {f"parameter {field[11:-1]}": "default 0" for field in claimed if field.startswith("parameters[")}
    not_zero = {"max_backlog": DEFAULT_BACKLOG, "pad_max_waste": DEFAULT_WASTE, "pad_max_wait_ms": DEFAULT_WAIT_MS}
    facts |= {f"parameter despina.{name}": _default(value) for name, value in not_zero.items()}
    read_by_openai = in_source(r'parameters\.get\("(\w+)"', "extensions/openai")
    facts |= {f"parameter {name}": "" for name in (PAD, TRIM, *read_by_openai)}
    variables = in_source(r'"(DESPINA_[A-Z_]+)"', "core", "backends/*", "extensions/*") - _PRIVATE_VARIABLES
    return facts | {f"variable {name}": "" for name in variables}


def _default(value):
    return f"default {value!r}" if type(value) in (bool, int, float, str) and value != "" else ""


def _serve():
    facts = {f"command serve {flags.flag_of(name)}": "" for name in (*flags.IGNORED, *flags._ALIASES)}
    for name, field in setting_fields(load_plugins()).items():
        flag = f"command serve {flags.flag_of(name)}"
        facts[flag] = _default(field.default)
        facts |= {f"{flag}={choice}": "" for choice in field.metadata["choices"]}
    for field in dataclasses.fields(metrics.MetricsConfig):
        facts[f"command serve --metrics-config={field.name}"] = _default(field.default)
    return facts | {f"command serve --trace-config={key}": "" for key in tracing._KEYS}


class _Built(Exception):
    pass


def _flags_of(command):
    """Run the command until it would read its arguments."""

    def stop(parser, *arguments):
        raise _Built(parser)

    main = pkgutil.resolve_name(command.target)
    try:
        # A default may come from a variable.
        with (
            mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop),
            mock.patch.dict("os.environ", clear=True),
        ):
            main([])
    except _Built as built:
        return dict(_options(f"command {command.name}", built.args[0]))
    raise AssertionError(f"'{command.name}' has no argparse parser, so its flags must be listed some other way")


def _options(command, parser):
    places = [action.metavar or action.dest.upper() for action in parser._get_positional_actions()]
    yield from ((f"{command} argument {place}", name) for place, name in enumerate(places, 1))
    for action in parser._get_optional_actions():
        for flag in set(action.option_strings) - {"-h", "--help"}:
            yield f"{command} {flag}", "required" if action.required else _default(action.default)
            yield from ((f"{command} {flag}={choice}", "") for choice in action.choices or ())
