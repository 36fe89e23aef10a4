"""The flags and hooks of API keys."""

from collections.abc import Callable, Mapping
from typing import Any

from despina.builtin.api_keys.keys import ApiKeys, ApiKeySettings
from despina.plugins import hookimpl
from despina.plugins.settings import Options


@hookimpl
def despina_settings() -> list[type]:
    return [ApiKeySettings]


@hookimpl
def despina_authenticator(
    options: Options, changed: Callable[[], None], inherited: Mapping[str, Any]
) -> ApiKeys | None:
    settings = options[ApiKeySettings]
    if settings.api_key_file or settings.http_restricted_api or settings.grpc_restricted_protocol:
        return ApiKeys(settings, changed, inherited.get("api_keys"))
    return None
