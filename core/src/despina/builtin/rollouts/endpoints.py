"""Routes that stage a version of a model, promote it, and roll it back."""

from typing import Any

import msgspec
from fastapi import Request

from despina.frontends.http.routing import Routes, read_body

_PATH = "/v2/repository/models/{model}/rollout"
_GROUP = "model-repository"


# With a misspelt `version`, a promotion would take whichever is staged.
class Clear(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    persist: bool | None = None


class Change(Clear):
    version: int | None = None


class Stage(Clear):
    version: int
    share: float = 0
    mirror: float = 0


def add_routes(routes: Routes) -> None:
    @routes.route("GET", _PATH, _GROUP)
    async def rollout(request: Request) -> Any:
        """Which version is live, which is staged, and what traffic that gets."""
        return await routes.call("rollout_status", request.path_params["model"])

    @routes.route("POST", _PATH, _GROUP, suffix="/stage", body=Stage)
    async def stage(request: Request) -> Any:
        """Load a version beside the live one, for requests that name it and a `share` or a `mirror` of the rest."""
        body, model = read_body(request, Stage), request.path_params["model"]
        return await routes.call("rollout_stage", model, body.version, body.share, body.mirror, body.persist)

    @routes.route("POST", _PATH, _GROUP, suffix="/promote", body=Change)
    async def promote(request: Request) -> Any:
        """Make a version live: by default, the staged one. Unless `persist` is false, the repository keeps that."""
        body = read_body(request, Change)
        return await routes.call("rollout_promote", request.path_params["model"], body.version, body.persist)

    @routes.route("POST", _PATH, _GROUP, suffix="/rollback", body=Change)
    async def roll_back(request: Request) -> Any:
        """Withdraw a version: by default the staged one, else the live one, in favour of the one that it replaced."""
        body = read_body(request, Change)
        return await routes.call("rollout_roll_back", request.path_params["model"], body.version, body.persist)

    @routes.route("POST", _PATH, _GROUP, suffix="/clear", body=Clear)
    async def clear(request: Request) -> Any:
        """End the rollout, so that `version_policy` alone chooses the versions again."""
        return await routes.call("rollout_clear", request.path_params["model"], read_body(request, Clear).persist)
