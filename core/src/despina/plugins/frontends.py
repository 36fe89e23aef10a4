"""For serving ports in processes other than the engine's."""

from despina.frontends.ports import FrontendPool, Ports, PortsState
from despina.frontends.process import relax_collector, tune_process
from despina.server.processes import restore_ports

__all__ = ["FrontendPool", "Ports", "PortsState", "relax_collector", "restore_ports", "tune_process"]
