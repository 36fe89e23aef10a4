"""For reaching the engine from another process, and for keeping that process running."""

from despina.ipc.arena import create_arenas
from despina.ipc.channel import Channel, CoalescingChannel, DeviceExporter
from despina.ipc.devices import DeviceImporter
from despina.ipc.frames import Codec
from despina.ipc.gateway import GatewayServer, RemoteGateway
from despina.ipc.logs import LogForwarder, accept_logs
from despina.ipc.supervisor import Supervisor

__all__ = [
    "Channel",
    "CoalescingChannel",
    "Codec",
    "DeviceExporter",
    "DeviceImporter",
    "GatewayServer",
    "LogForwarder",
    "RemoteGateway",
    "Supervisor",
    "accept_logs",
    "create_arenas",
]
