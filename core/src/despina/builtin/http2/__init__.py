"""Carries gRPC over Despina's own HTTP/2 server, which is the default.

Only `connection` does I/O; the rest is a state machine that reaches the loop through `link.LoopAccess`. Bytes pass
through `reader`, `heads`, `content` and a call's `Inbox` to the service, and come back through its `Outbox` and
`writer`. `session` holds what the calls of a connection share, and `watch` has keepalive pings and timeouts.
"""
