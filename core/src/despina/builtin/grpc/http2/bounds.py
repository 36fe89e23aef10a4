"""What one connection may ask of the server. docs/reference/grpc.md lists these."""

MAX_STREAMS = 4096
MAX_FRAME = 4 << 20
STREAM_WINDOW = 4 << 20
# So large that a paused stream cannot stall the others. --max-pending-bytes is what bounds the buffers.
CONNECTION_WINDOW = 1 << 30

MAX_METADATA = 32 << 10
"""The decoded headers of a call. More fails the call."""
MAX_BLOCK = 64 << 10
"""An encoded header block, or any frame that must be whole to be read. More ends the connection."""
MAX_SETTINGS = 64
MAX_TRAILERS = 64

# Against floods: each ping, reset or other frame that carries no call costs one from an allowance, which is refilled
# with time and with each response. A connection that spends it is closed.
ALLOWANCE = 10_000
ALLOWANCE_PER_SECOND = 1_000
ALLOWANCE_PER_RESPONSE = 2

# A client that leaves this many bytes of responses unread, over this many calls, may open no new calls.
MAX_UNREAD = 256 << 20
MAX_UNREAD_CALLS = 16
MAX_UNREAD_CONTROL = 1 << 20
"""Bytes of our acknowledgements and resets that a client may leave unread. More ends the connection."""

MIN_PROGRESS = 16 << 10
"""How much of a message must arrive within each --read-timeout-secs."""
