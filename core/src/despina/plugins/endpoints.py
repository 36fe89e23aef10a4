"""For serving a control call over HTTP and gRPC."""

from despina.frontends.endpoints import MODEL_PATHS, Endpoint, GrpcMethod, HttpRoute, from_base64, parameter_values

__all__ = ["MODEL_PATHS", "Endpoint", "GrpcMethod", "HttpRoute", "from_base64", "parameter_values"]
