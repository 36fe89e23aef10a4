"""Declares a setting once, for both the command line and `Server`. A field's name is its flag's."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from despina.base.errors import InvalidArgument, quote, suggest

SWITCHES = dict.fromkeys(("1", "true", "on", "yes"), True) | dict.fromkeys(("0", "false", "off", "no"), False)
"""The spellings of true and false, in lower case."""


def setting(
    default: Any,
    help: str,
    *,
    choices: tuple[str, ...] = (),
    least: int = 0,
    most: int = 2**63 - 1,
    value: str = "",
    needs: tuple[Callable[[Any], object], str] | None = None,
) -> Any:
    """A dataclass field that is a flag. Its type is its default's, and a tuple of text makes the flag repeatable.

    `value` names the value in the help. `needs` is a test of the whole dataclass, and the words for what it tests: the
    server warns if the flag is set and the test fails.
    """
    metadata = {"help": help, "choices": choices, "least": least, "most": most, "value": value, "needs": needs}
    return dataclasses.field(default=default, metadata=metadata)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_settings(settings: Any) -> None:
    for field in dataclasses.fields(settings):
        value, rules = getattr(settings, field.name), field.metadata
        if rules["choices"] and value not in rules["choices"]:
            raise InvalidArgument(f"{flag_of(field.name)} is {quote(value)} but takes {' or '.join(rules['choices'])}")
        if type(value) in (int, float) and not rules["least"] <= value <= rules["most"]:
            bound = f"at most {rules['most']}" if value > rules["most"] else f"at least {rules['least']}"
            raise InvalidArgument(f"{flag_of(field.name)} is {value} but must be {bound}")


def scoped_pairs(flag: str, items: Iterable[str], form: str) -> dict[str, dict[str, str]]:
    """Read values of the form `[scope,]key=value`. Those with no scope go under the empty string."""
    scopes: dict[str, dict[str, str]] = {}
    for item in items:
        name, equals, value = item.partition("=")
        scope, _, key = name.rpartition(",")
        if not equals or not key:
            raise InvalidArgument(f"{flag} is {quote(name)} but takes {form}")
        scopes.setdefault(scope.strip(), {})[key.strip()] = value
    return scopes


def by_model(items: Iterable[str]) -> dict[str, str]:
    """Read values of the form `[MODEL=]VALUE`. One with no model goes under the empty string."""
    return {model: value for model, _, value in (item.rpartition("=") for item in items)}


def for_model(items: Iterable[str], model: str) -> str:
    """Among values of the form `[MODEL=]VALUE`, this model's own, or else the one for all models, or else nothing."""
    choices = by_model(items)
    return choices.get(model) or choices.get("", "")


def refuse_unknown(flag: str, given: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for key in given:
        if key not in known:
            raise InvalidArgument(
                f"{flag} has no option {quote(key)}{suggest(key, known) or '; it has ' + ', '.join(known)}"
            )
