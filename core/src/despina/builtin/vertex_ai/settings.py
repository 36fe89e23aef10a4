"""The flags of the Vertex AI port, and the defaults that the platform's variables give them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.settings import flag_of, setting

_ROUTE_VARIABLES = {"vertex_ai_health_route": "AIP_HEALTH_ROUTE", "vertex_ai_predict_route": "AIP_PREDICT_ROUTE"}
_ON = (lambda settings: settings.allow_vertex_ai, "--allow-vertex-ai=true")


@dataclass(frozen=True)
class VertexSettings:
    """Vertex AI"""

    allow_vertex_ai: bool = setting(False, "listen for Vertex AI's requests; AIP_MODE=PREDICTION turns it on")
    vertex_ai_address: str = setting("", "its address, in place of --host", value="ADDRESS", needs=_ON)
    vertex_ai_port: int = setting(8080, "its port, or $AIP_HTTP_PORT; 0 picks a free one", most=65535, needs=_ON)
    vertex_ai_default_model: str = setting(
        "", "the model of the predict route; not needed if there is only one", value="NAME", needs=_ON
    )
    vertex_ai_health_route: str = setting("", "its path for probes, or $AIP_HEALTH_ROUTE", value="REGEX", needs=_ON)
    vertex_ai_predict_route: str = setting("", "its path for the rest, or $AIP_PREDICT_ROUTE", value="REGEX", needs=_ON)


def route_pattern(settings: VertexSettings, name: str) -> re.Pattern[str]:
    route, variable = getattr(settings, name), _ROUTE_VARIABLES[name]
    if not route:
        raise InvalidArgument(f"the Vertex AI port needs {variable} or {flag_of(name)}")
    try:
        return re.compile(route)
    except re.error as error:
        raise InvalidArgument(f"{variable} is {quote(route)}, which is no regular expression: {error}") from None


def defaults(variables: Mapping[str, str], paths: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    on_platform = variables.get("AIP_MODE") == "PREDICTION"
    if not given.get("allow_vertex_ai", on_platform):
        return {}
    values: dict[str, Any] = {name: variables.get(variable, "") for name, variable in _ROUTE_VARIABLES.items()}
    if port := variables.get("AIP_HTTP_PORT"):
        if not re.fullmatch("[0-9]{1,5}", port):
            raise InvalidArgument(f"AIP_HTTP_PORT is {quote(port)} but takes a port's number")
        values["vertex_ai_port"] = int(port)
    if not paths and (uri := variables.get("AIP_STORAGE_URI")):
        values["model_repository"] = [uri]
    if on_platform:
        values |= {"allow_vertex_ai": True, "allow_http": False, "allow_grpc": False}
        # The platform calls from outside the container. The other ports stay where they were.
        if not (given.get("host") or variables.get("DESPINA_HOST")):
            values["vertex_ai_address"] = "0.0.0.0"
    return values
