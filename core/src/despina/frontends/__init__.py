"""The ports: bytes to requests and back. They reach the engine only through a `Gateway`."""
