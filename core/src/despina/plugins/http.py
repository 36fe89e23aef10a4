"""For a direct route's action, and for a port that speaks HTTP/1.1. It does not import FastAPI."""

from despina.frontends.http.connection import Connection, StreamedReply
from despina.frontends.http.head import Head, Route
from despina.frontends.http.inference import prepare
from despina.frontends.http.origins import Origins
from despina.frontends.http.port import Action, Port
from despina.frontends.http.replies import STATUS_OF, Refusal, error_body

__all__ = [
    "STATUS_OF",
    "Action",
    "Connection",
    "Head",
    "Origins",
    "Port",
    "Refusal",
    "Route",
    "StreamedReply",
    "error_body",
    "prepare",
]
