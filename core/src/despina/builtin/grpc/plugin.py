"""Opens the gRPC port."""

from despina.plugins import hookimpl
from despina.plugins.ports import GrpcSettings, PortContext, PortServer, PortSpec
from despina.plugins.settings import Options


@hookimpl
def despina_ports(options: Options) -> list[PortSpec]:
    settings = options[GrpcSettings]
    if not settings.allow_grpc:
        return []
    direct = settings.grpc_transport == "direct"

    def serve(context: PortContext) -> PortServer:
        if direct:
            from despina.builtin.grpc.http2.connection import Http2Server

            return Http2Server(context, settings)
        from despina.builtin.grpc.grpcio import GrpcioServer

        return GrpcioServer(context, settings)

    spec = PortSpec(
        "grpc",
        settings.grpc_port,
        serve,
        address=settings.grpc_address,
        reuse=settings.reuse_grpc_port,
        title="GRPCInferenceService",
        tls_settings=settings,
        any_process=direct,
        listens_itself=not direct,
    )
    return [spec]
