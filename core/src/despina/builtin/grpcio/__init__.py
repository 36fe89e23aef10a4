"""Carries gRPC over grpcio, with --grpc-transport=grpcio."""
