"""The flag and the hook of frontend processes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from despina.plugins import hookimpl
from despina.plugins.gateway import Gateway
from despina.plugins.settings import Options, setting

if TYPE_CHECKING:
    from despina.plugins.frontends import FrontendPool, PortsState


@dataclass(frozen=True)
class FrontendSettings:
    """Frontend processes"""

    frontends: int = setting(1, "how many processes parse requests and encode responses", least=1, most=256)


@hookimpl
def despina_settings() -> list[type]:
    return [FrontendSettings]


@hookimpl
def despina_frontend_pool(
    options: Options, gateway: Gateway, ports: list[str], snapshot: Callable[[], PortsState]
) -> FrontendPool | None:
    size = options[FrontendSettings].frontends
    if size == 1:
        return None
    from despina.builtin.frontend_processes.pool import ProcessPool

    return ProcessPool(gateway, snapshot, ports, size)
