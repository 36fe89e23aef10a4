"""The gRPC port: the service, and the two transports that --grpc-transport chooses between."""
