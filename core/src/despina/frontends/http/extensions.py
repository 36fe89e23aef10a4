"""The FastAPI routers that plugins add under prefixes of their own. A broken plugin costs only its own."""

import json
import logging
import pkgutil
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fastapi import APIRouter

from despina.base.client import Client
from despina.base.errors import quote
from despina.discovery.manager import PluginManager
from despina.discovery.specs import RoutesSpec
from despina.frontends.endpoints import GROUPS, PUBLIC
from despina.frontends.http.replies import Refusal, error_body

log = logging.getLogger("despina")


class Extension(NamedTuple):
    spec: RoutesSpec
    router: APIRouter
    errors: Callable[[int, str], Any] | None


def extension_at(extensions: Iterable[Extension], path: str) -> Extension | None:
    """The one with the longest prefix that the path is under."""
    under = (each for each in extensions if f"{path}/".startswith(f"{each.spec.prefix}/"))
    return max(under, key=lambda each: len(each.spec.prefix), default=None)


def refusal_body(extensions: Iterable[Extension], path: str, refusal: Refusal) -> bytes:
    if (extension := extension_at(extensions, path)) is not None and extension.errors is not None:
        try:
            return json.dumps(extension.errors(refusal.status, refusal.message)).encode()
        except Exception:
            # The request must be answered all the same, or it would count against the limits for ever.
            log.exception("%s failed to word an error", extension.spec.errors)
    return error_body(refusal.message)


def load_extensions(plugins: PluginManager, client: Client) -> list[Extension]:
    extensions, owners = [], {"/v2": "Despina", "/docs": "Despina"}
    for plugin, spec in plugins.specs("despina_routes", RoutesSpec):
        package = plugin.origin
        try:
            if not re.fullmatch(r"(/[\w.-]+)+", spec.prefix):
                raise ValueError(f"the prefix must look like /name, not {quote(spec.prefix)}")
            if spec.group not in (PUBLIC, *GROUPS):
                raise ValueError(f"there is no group {quote(spec.group)}")
            if (owner := owners.setdefault("/" + spec.prefix.split("/")[1], package)) != package:
                raise ValueError(f"{owner} has routes there")
            errors = pkgutil.resolve_name(spec.errors) if spec.errors else None
            extensions.append(Extension(spec, pkgutil.resolve_name(spec.target)(client), errors))
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
            log.error(
                "plugin '%s': the routes of %s under %s are not served: %s", plugin.name, package, spec.prefix, fault
            )
    return extensions
