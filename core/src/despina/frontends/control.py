"""The arguments of administrative calls that both protocols carry as loose parameters."""

from collections.abc import Mapping
from typing import Any

from despina.base.errors import InvalidArgument, Unsupported, quote
from despina.base.parameters import flag

FILE = "file:"


def refuse_repository(name: str) -> None:
    """Ignoring the name would act on a model of any repository."""
    if name:
        raise Unsupported("'repository_name' specification is not supported; repositories have no names")


def load_arguments(parameters: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    """The config, and the files as Latin-1 text."""
    config, files = "", {}
    for key, value in parameters.items():
        if key == "config" and isinstance(value, str):
            config = value
        elif key.startswith(FILE) and isinstance(value, bytes):
            files[key.removeprefix(FILE)] = value.decode("latin-1")
        else:
            raise InvalidArgument(
                f"unrecognized load parameter {quote(key)}, or one of the wrong type: "
                f"there are 'config', a string of JSON, and '{FILE}<version>/<name>', a file's bytes"
            )
    return config, files


def unloads_dependents(parameters: Mapping[str, Any]) -> bool:
    for key in parameters.keys() - {"unload_dependents"}:
        raise InvalidArgument(f"unrecognized unload parameter {quote(key)}; there is only 'unload_dependents'")
    return flag("unload_dependents", parameters.get("unload_dependents", False))
