"""Carries gRPC over Despina's own HTTP/2 server, which is the default.

A gRPC call is one HTTP/2 stream: a HEADERS frame that names the method, DATA frames that hold messages, each behind a
five-byte prefix, and from the server a last HEADERS frame, the trailers, with the status. Flow control gives each
stream, and the connection as a whole, a window: the bytes of DATA that its sender may still send.

Only `connection` does I/O. The rest is a state machine, which tests drive with bytes and a fake clock:

- In: `reader` cuts bytes into frames. `headers` opens a call, `data_frames` passes DATA to the call's `inbox`, which
  gives the gRPC service whole messages, and `control_frames` takes all other frames.
- Out: the service writes to the call, whose `outbox` holds what must wait. `writer` gathers frames into one write.
- `session` owns the calls of a connection, and `timeouts` its keepalive pings and time limits.

A small call has a fast path each way, `FrameReader.receive` and `Http2Call.reply`, that needs neither box.
"""
