"""For serving ports in processes other than the engine's, or before something that stands in for an engine."""

from despina.frontends.ports import FrontendPool, Ports, PortsState
from despina.frontends.process import relax_collector, tune_process
from despina.server.frontends import FrontendManager, Models
from despina.server.logs import Logs
from despina.server.processes import restore_ports

__all__ = [
    "FrontendManager",
    "FrontendPool",
    "Logs",
    "Models",
    "Ports",
    "PortsState",
    "relax_collector",
    "restore_ports",
    "tune_process",
]
