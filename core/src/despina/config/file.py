"""A config together with where it came from, so that any later fault can be given a line."""

import functools
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf import text_format

from despina.base.errors import ConfigError, InvalidArgument
from despina.base.text import MIB, read_text, without_surrogates
from despina.config.convert import Config, normalise, to_dict
from despina.config.diagnose import diagnose
from despina.config.outline import Outline, drop_trailing_commas, outline
from despina.schema import message_class

SIZE_LIMIT = 4 * MIB


@dataclass(frozen=True)
class ConfigFile:
    """A parsed config, with the path or request that it came from. `explain` gives a fault its line."""

    config: Config
    origin: str
    text: str = field(default="", repr=False, compare=False)
    """The protobuf text, if there was any."""

    @functools.cached_property
    def _outline(self) -> Outline:
        return outline(self.text)

    def explain(self, error: ConfigError) -> str:
        """`origin:LINE: message`, without the line if the error's field is not in the text."""
        return _at(self.origin, self._outline.line_of(error.field), error.message)


def _at(origin: str, line: int, message: str) -> str:
    return f"{origin}:{line}: {message}" if line else f"{origin}: {message}"


def config_text(path: Path) -> str:
    """A config.pbtxt's text, whatever its encoding. A file that does not exist is empty."""
    if not os.path.lexists(path):
        return ""
    return without_surrogates(read_text(path, limit=SIZE_LIMIT, comments=True))


def read_config(path: Path) -> ConfigFile:
    """Parse a config.pbtxt. A file that does not exist is an empty config."""
    return parse_text(config_text(path), str(path))


def parse_text(text: str, origin: str) -> ConfigFile:
    """Parse the text of a config.pbtxt. A fault is an `InvalidArgument` that starts with `origin` and its line."""
    text = drop_trailing_commas(text)
    try:
        return ConfigFile(to_dict(text_format.Parse(text, message_class("ModelConfig")())), origin, text)
    except ConfigError as error:
        raise InvalidArgument(ConfigFile({}, origin, text).explain(error)) from None
    except (text_format.ParseError, ValueError, TypeError) as error:
        line = error.GetLine() if isinstance(error, text_format.ParseError) else 0
        fault = diagnose(text) or (line or 0, str(error).partition(" : ")[2][-300:] or str(error))
        raise InvalidArgument(_at(origin, *fault)) from None


def parse_json(text: str, origin: str) -> ConfigFile:
    """Parse the JSON config that a load request may carry."""
    if len(text) > SIZE_LIMIT:
        raise InvalidArgument(f"{origin} is larger than the limit of {SIZE_LIMIT // MIB} MiB")
    try:
        return ConfigFile(normalise(json.loads(text.removeprefix("\ufeff"))), origin)
    except ConfigError as error:
        raise InvalidArgument(_at(origin, 0, error.message)) from None
    except json.JSONDecodeError as error:
        hint = "" if text.lstrip().startswith("{") else "; this config is a JSON object, not config.pbtxt text"
        raise InvalidArgument(
            _at(origin, error.lineno, f"not JSON: {error.msg} (column {error.colno}){hint}")
        ) from None
    except (RecursionError, ValueError):
        raise InvalidArgument(_at(origin, 0, "the JSON is nested too deeply or holds too long a number")) from None
