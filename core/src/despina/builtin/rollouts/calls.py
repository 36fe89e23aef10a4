"""The control calls of rollouts, and the HTTP routes that carry them. Each call answers with the rollout's state."""

from dataclasses import dataclass
from typing import Any

import msgspec

from despina.plugins.endpoints import Endpoint, HttpRoute
from despina.plugins.gateway import ControlCall

Status = dict[str, Any]

_PATH = "/v2/repository/models/{model}/rollout"


@dataclass(frozen=True)
class RolloutStatus(ControlCall[Status]):
    model: str


@dataclass(frozen=True)
class ClearRollout(ControlCall[Status]):
    model: str
    persist: bool | None


@dataclass(frozen=True)
class StageVersion(ControlCall[Status]):
    model: str
    persist: bool | None
    version: int
    share: float
    mirror: float


@dataclass(frozen=True)
class PromoteVersion(ControlCall[Status]):
    model: str
    persist: bool | None
    version: int | None


@dataclass(frozen=True)
class RollBackVersion(ControlCall[Status]):
    model: str
    persist: bool | None
    version: int | None


# Unknown fields are refused: with a misspelt `version`, a promotion would take whichever is staged.
class Clear(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    persist: bool | None = None


class Change(Clear):
    version: int | None = None


class Stage(Clear):
    version: int
    share: float = 0
    mirror: float = 0


def _change(verb: str, call: Any, body: type[Clear], description: str) -> Endpoint:
    """The body's fields are the call's."""
    route = HttpRoute(
        "POST",
        [f"{_PATH}/{verb}"],
        description,
        lambda path, given: call(path["model"], **msgspec.structs.asdict(given)),
        body,
    )
    return Endpoint(call.__name__, "model-repository", [route])


ENDPOINTS = (
    Endpoint(
        "RolloutStatus",
        "model-repository",
        [
            HttpRoute(
                "GET",
                [_PATH],
                "Which version is live, which is staged, and what traffic that gets.",
                lambda path, body: RolloutStatus(path["model"]),
            )
        ],
    ),
    _change(
        "stage",
        StageVersion,
        Stage,
        "Load a version beside the live one, for requests that name it and a `share` or a `mirror` of the rest.",
    ),
    _change(
        "promote",
        PromoteVersion,
        Change,
        "Make a version live: by default, the staged one. Unless `persist` is false, the repository keeps that.",
    ),
    _change(
        "rollback",
        RollBackVersion,
        Change,
        "Withdraw a version: by default the staged one, else the live one, in favour of the one that it replaced.",
    ),
    _change(
        "clear", ClearRollout, Clear, "End the rollout, so that `version_policy` alone chooses the versions again."
    ),
)
