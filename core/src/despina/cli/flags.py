"""The command line of `despina serve`: tritonserver's, in both of its spellings, plus paths."""

import dataclasses
import shutil
import textwrap
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from despina.base.errors import InvalidArgument, quote, suggest
from despina.base.settings import SWITCHES, flag_of
from despina.discovery.manager import PluginManager
from despina.server.options import KINDS, setting_fields, setting_groups
from despina.server.plugins import load_plugins

IGNORED = (
    "buffer_manager_thread_count",
    "cache_directory",
    "cuda_virtual_address_size",
    "enable_peer_access",
    "grpc_infer_allocation_pool_size",
    "grpc_infer_thread_count",
    "grpc_max_response_pool_size",
    "host_policy",
    "http_thread_count",
    "pinned_memory_pool_byte_size",
    "repoagent_directory",
    "sagemaker_thread_count",
    "vertex_ai_thread_count",
)
"""These tune only Triton's speed, memory pools or own libraries."""

# Older names, each with the setting that it stands for and the form of its value there.
_ALIASES = {
    "model_store": ("model_repository", "{}"),
    "strict_model_config": ("disable_auto_complete_config", "{}"),
    "response_cache_byte_size": ("cache_config", "local,size={}"),
}


class CommandLine(NamedTuple):
    paths: list[str]
    values: dict[str, Any]
    warnings: list[str]
    plugins: PluginManager


def parse(arguments: Sequence[str]) -> CommandLine:
    """Read the paths and flags of `despina serve`. The `values` of the result are what `Options` takes."""
    line = CommandLine([], {}, [], load_plugins(_disabled_plugins(arguments)))
    settings = setting_fields(line.plugins)
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        if argument == "--":
            line.paths.extend(rest)
            break
        if not argument.startswith("-"):
            line.paths.append(argument)
            continue
        flag, equals, text = argument.partition("=")
        name = _full_name(flag, settings, line.plugins)
        target, form = _ALIASES.get(name, (name, "{}"))
        if not equals:
            text = _next_value(flag, settings.get(target), rest)
        if name in IGNORED:
            line.warnings.append(f"{flag_of(name)} has no effect on Despina, and is ignored")
        elif isinstance(settings[target].default, tuple):
            line.values.setdefault(target, []).append(form.format(text))
        else:
            line.values[target] = _value(flag, settings[target], text)
    return line


def _disabled_plugins(arguments: Sequence[str]) -> list[str]:
    """These are read before the other flags, since the plugins decide which flags there are."""
    names = []
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument == "--":
            break
        flag, equals, value = argument.partition("=")
        flag = flag.replace("_", "-")
        if flag.startswith("--disable-p") and "--disable-plugin".startswith(flag):
            names.append(value if equals else following)
    return names


def _full_name(flag: str, settings: Collection[str], plugins: PluginManager) -> str:
    """Like tritonserver, this takes any unambiguous start of a name, such as the common `--model-repo`."""
    names = [*settings, *IGNORED, *(old for old, (new, _) in _ALIASES.items() if new in settings)]
    name = flag.removeprefix("--").replace("-", "_")
    matches = [name] if name in names else [each for each in names if each.startswith(name)]
    if len(matches) == 1:
        return matches[0]
    if matches and name:
        raise InvalidArgument(f"{flag} could be {' or '.join(map(flag_of, matches))}")
    hint = suggest(flag, map(flag_of, names)) or "; see --help"
    raise InvalidArgument(f"there is no flag {quote(flag)}{hint}{plugins.absent()}")


def _next_value(flag: str, field: dataclasses.Field[Any] | None, rest: list[str]) -> str:
    if field is not None and isinstance(field.default, bool):
        return rest.pop(0) if rest and rest[0].lower() in SWITCHES else "true"
    if not rest or rest[0].startswith("--"):
        raise InvalidArgument(f"{flag} needs a value")
    return rest.pop(0)


def _value(flag: str, field: dataclasses.Field[Any], text: str) -> Any:
    kind: type = type(field.default)
    try:
        if kind is bool:
            return SWITCHES[text.lower()]
        if flag == "--log-verbose" and text.lower() in SWITCHES:
            return int(SWITCHES[text.lower()])
        return text.lower() if field.metadata["choices"] else kind(text)
    except (KeyError, ValueError):
        raise InvalidArgument(f"{flag} is {quote(text)} but takes {KINDS[kind]}") from None


def help_text(usage: str) -> str:
    width = min(shutil.get_terminal_size().columns, 120)
    groups = setting_groups(load_plugins())
    return "\n".join([usage, *(line for group in groups for line in _group_help(group, width))])


def _group_help(group: Any, width: int) -> Iterator[str]:
    yield f"\n{group.__doc__}"
    for field in dataclasses.fields(group):
        rules, default = field.metadata, field.default
        plain = {bool: "true|false", int: "N", float: "N"}.get(type(default), "TEXT")
        yield f"  {flag_of(field.name)}={rules['value'] or '|'.join(rules['choices']) or plain}"
        note = _default_note(default)
        yield textwrap.fill(rules["help"] + note, width, initial_indent=" " * 6, subsequent_indent=" " * 6)


def _default_note(default: object) -> str:
    if isinstance(default, tuple):
        return " (repeatable)"
    if isinstance(default, bool):
        return f" [{str(default).lower()}]"
    if isinstance(default, float):
        return f" [{default:g}]"
    return "" if default == "" else f" [{default}]"
