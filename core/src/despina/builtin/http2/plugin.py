"""Opens the gRPC port, if --grpc-transport is `direct`."""

from despina.plugins import hookimpl
from despina.plugins.ports import GrpcSettings, PortContext, PortServer, PortSpec, grpc_port
from despina.plugins.settings import Options


@hookimpl
def despina_ports(options: Options) -> list[PortSpec]:
    settings = options[GrpcSettings]

    def serve(context: PortContext) -> PortServer:
        from despina.builtin.http2.connection import Http2Server

        return Http2Server(context, settings)

    if settings.allow_grpc and settings.grpc_transport == "direct":
        return [grpc_port(settings, serve, listens_itself=False)]
    return []
