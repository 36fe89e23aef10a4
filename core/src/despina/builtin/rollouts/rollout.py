"""Which version of a model is live and which is on trial: the moves between such states, and their file."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from despina.plugins.errors import InvalidArgument, quote, suggest
from despina.plugins.repository import read_text

FORMAT = 1


@dataclass(frozen=True)
class Rollout:
    """One state of a model's rollout, as `rollout.json` holds it. Each move returns the next state."""

    live: int
    """Answers the requests that name no version."""
    previous: int | None = None
    """What was live before the last promotion."""
    staged: int | None = None
    share: float = 0
    """The part of the live version's requests that the staged one answers instead."""
    mirror: float = 0
    """The part of the rest of which the staged version gets a copy, whose answer is dropped."""

    def __post_init__(self) -> None:
        for name in ("live", "previous", "staged"):
            if name == "live" or getattr(self, name) is not None:
                check_version(name, getattr(self, name))
        for name in ("share", "mirror"):
            value = getattr(self, name)
            if type(value) not in (int, float) or not 0 <= value <= 1:
                raise InvalidArgument(f"'{name}' is {quote(value)} but takes a number from 0 to 1, such as 0.05 for 5%")
            if value and self.staged is None:
                raise InvalidArgument(f"'{name}' needs a staged version")
        if self.staged == self.live:
            raise InvalidArgument(f"version {self.live} is live, so it cannot be staged")

    def stage(self, version: int, share: float = 0, mirror: float = 0) -> "Rollout":
        return Rollout(self.live, self.previous, version, share, mirror)

    def promote(self, version: int | None = None) -> "Rollout":
        """Promoting the live version changes nothing, so a call that names its version can be repeated."""
        version = self.staged if version is None else version
        if version is None:
            raise InvalidArgument("no version is staged; stage one, or name the version to promote")
        return self if version == self.live else Rollout(version, self.live)

    def roll_back(self, version: int | None = None) -> "Rollout":
        """Withdraw `version`: by default the staged one, else the live one. One that is neither changes nothing."""
        if self.staged is not None and version in (None, self.staged):
            return Rollout(self.live, self.previous)
        if version not in (None, self.live):
            return self
        if self.previous is None:
            raise InvalidArgument(f"version {self.live} replaced no other; name the version to promote instead")
        return Rollout(self.previous)

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=2).encode() + b"\n"


def check_version(name: str, value: Any) -> None:
    if type(value) is not int or not 0 <= value < 10**18:
        raise InvalidArgument(f"'{name}' is {quote(value)} but takes a version's number")


def read_rollout(path: Path) -> Rollout | None:
    if not os.path.lexists(path):
        return None
    text = read_text(path, limit=1 << 20)
    try:
        return _decode(json.loads(text, parse_float=_number))
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"{path}:{error.lineno}: not JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise InvalidArgument(f"{path}: the JSON is nested too deeply or holds too long a number") from None
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}: {error.message}") from None


def _number(text: str) -> float:
    """Some writers of JSON spell 2 as 2.0."""
    return int(value) if (value := float(text)).is_integer() else value


def _decode(values: Any) -> Rollout:
    if not isinstance(values, dict) or "format" not in values:
        raise InvalidArgument(f'a rollout is an object such as {{"format": {FORMAT}, "live": 1}}')
    if (found := values.pop("format")) != FORMAT:
        raise InvalidArgument(f"its format is {quote(found)}, and this release of Despina reads format {FORMAT}")
    known = [field.name for field in dataclasses.fields(Rollout)]
    for key in values:
        if key not in known:
            raise InvalidArgument(f"unknown field {quote(key)}{suggest(key, known)}")
    values.setdefault("live", None)
    return Rollout(**values)
