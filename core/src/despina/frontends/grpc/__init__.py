"""The gRPC service. The transports that carry it are plugins."""
