"""Opens the gRPC port, if --grpc-transport is `grpcio`."""

from despina.plugins import hookimpl
from despina.plugins.ports import GrpcSettings, PortContext, PortServer, PortSpec, grpc_port
from despina.plugins.settings import Options


@hookimpl
def despina_ports(options: Options) -> list[PortSpec]:
    settings = options[GrpcSettings]

    def serve(context: PortContext) -> PortServer:
        from despina.builtin.grpcio.server import GrpcioServer

        return GrpcioServer(context, settings)

    if settings.allow_grpc and settings.grpc_transport == "grpcio":
        return [grpc_port(settings, serve, listens_itself=True)]
    return []
