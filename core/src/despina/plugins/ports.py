"""For opening a port."""

from despina.frontends.net.admission import AdmissionController
from despina.frontends.net.port import Connections, PortConnection, PortContext, PortServer, PortSpec
from despina.frontends.settings import AccessSettings, GrpcSettings, HttpSettings, LimitSettings

__all__ = [
    "AccessSettings",
    "AdmissionController",
    "Connections",
    "GrpcSettings",
    "HttpSettings",
    "LimitSettings",
    "PortConnection",
    "PortContext",
    "PortServer",
    "PortSpec",
]
