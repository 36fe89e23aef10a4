"""For opening a port."""

from despina.frontends.net.admission import AdmissionController
from despina.frontends.net.answers import SMALL_ANSWER
from despina.frontends.net.port import Activity, Connections, PortConnection, PortContext, PortServer, PortSpec
from despina.frontends.net.shares import Claim, Holder
from despina.frontends.settings import AccessSettings, GrpcSettings, HttpSettings, LimitSettings

__all__ = [
    "SMALL_ANSWER",
    "AccessSettings",
    "Activity",
    "AdmissionController",
    "Claim",
    "Connections",
    "GrpcSettings",
    "Holder",
    "HttpSettings",
    "LimitSettings",
    "PortConnection",
    "PortContext",
    "PortServer",
    "PortSpec",
]
