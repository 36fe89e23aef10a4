"""For a direct route's action, and for a port that speaks HTTP/1.1. It does not import FastAPI."""

from despina.frontends.http.connection import Connection, StreamedReply
from despina.frontends.http.head import Head, Route
from despina.frontends.http.inference import prepare
from despina.frontends.http.origins import Origins
from despina.frontends.http.port import Action, Port
from despina.frontends.http.replies import STATUS_OF, Refusal, error_body
from despina.protocol.compression import WORTHWHILE, choose_coding, compress, decompress
from despina.protocol.plan import Buffer

__all__ = [
    "STATUS_OF",
    "WORTHWHILE",
    "Action",
    "Buffer",
    "Connection",
    "Head",
    "Origins",
    "Port",
    "Refusal",
    "Route",
    "StreamedReply",
    "choose_coding",
    "compress",
    "decompress",
    "error_body",
    "prepare",
]
