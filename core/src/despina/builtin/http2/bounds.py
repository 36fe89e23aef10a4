"""What one connection may ask of the server. docs/grpc.md lists these."""

MAX_STREAMS = 4096
MAX_FRAME = 4 << 20
STREAM_WINDOW = 4 << 20
# A held stream must not stall the others, so this window never closes. The budget bounds what is buffered.
CONNECTION_WINDOW = 1 << 30

MAX_METADATA = 32 << 10
"""The decoded headers of a call. More fails the call."""
MAX_BLOCK = 64 << 10
"""An encoded header block, or any frame that must be whole to be read. More ends the connection."""
MAX_SETTINGS = 64
MAX_TRAILERS = 64

# Frames that do no useful work draw on an allowance, which grows with time and with each response.
ALLOWANCE = 10_000
ALLOWANCE_PER_SECOND = 1_000
ALLOWANCE_PER_RESPONSE = 2

# A client that leaves this much unread, over this many calls, gets no new ones.
MAX_UNREAD = 256 << 20
MAX_UNREAD_CALLS = 16
MAX_UNREAD_CONTROL = 1 << 20

MIN_PROGRESS = 16 << 10
"""How much of a message must arrive within each --read-timeout-secs."""
