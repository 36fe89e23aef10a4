"""A plugin with a port, a flag, an authenticator and routes, on public names only."""

import asyncio
from dataclasses import dataclass

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from despina.plugins import hookimpl
from despina.plugins.access import Authenticator, Denied
from despina.plugins.endpoints import MODEL_PATHS
from despina.plugins.http import StreamedReply
from despina.plugins.ports import PortConnection, PortServer, PortSpec
from despina.plugins.settings import setting


@dataclass(frozen=True)
class EchoSettings:
    """Echo"""

    echo_port: int = setting(0, "its port")
    password: str = setting("", "what callers must send in x-password")


class EchoConnection(PortConnection):
    def data_received(self, data):
        self.transport.write(data)

    def shutdown(self):
        self.transport.write(b"bye")
        super().shutdown()


class EchoPort(PortServer):
    def __init__(self, context):
        self.context = context

    def connect(self, crowded):
        return EchoConnection(self.context.connections)


class Password(Authenticator):
    def __init__(self, password):
        self.password = password.encode()

    def credentials(self, protocol):
        return [b"x-password"]

    def check(self, protocol, group, headers):
        if group != "health" and headers.get(b"x-password") != self.password:
            raise Denied("unauthenticated", "wrong password")


@hookimpl
def despina_settings():
    return [EchoSettings]


@hookimpl
def despina_ports(options):
    return [PortSpec("echo", options[EchoSettings].echo_port, EchoPort, any_process=True)]


@hookimpl
def despina_authenticator(options):
    password = options[EchoSettings].password
    return Password(password) if password else None


@hookimpl
def despina_api_routes(routes):
    def choose(route, path):
        def spell(connection, head, body):
            reply = StreamedReply(connection, 200, b"X-Form: direct\r\n")
            reply.write(path["model"].encode())
            reply.write(body, last=True)

        return None if route.query else spell

    routes.direct("POST", MODEL_PATHS, "inference", choose, suffix=":spell")

    @routes.route("POST", MODEL_PATHS, "inference", suffix=":spell")
    async def spell(request: Request):
        return {"form": "ordinary", "query": dict(request.query_params), "body": (await request.body()).decode()}

    async def extend(document):
        document["paths"]["/v2/models/secret:spell"] = {}

    routes.describe("metadata", extend)

    async def pieces(fail):
        yield b"one"
        await asyncio.sleep(0)
        if fail:
            raise ValueError("in the middle")
        yield b"two"

    async def odd(request: Request):
        return {
            "stream": lambda: StreamingResponse(pieces(False)),
            "broken": lambda: StreamingResponse(pieces(True)),
            "empty": lambda: Response(status_code=204),
            "split": lambda: Response(b"x", headers={"X-A": "a\r\nSet-Cookie: b"}),
            "long": lambda: Response(b"abc", headers={"Content-Length": "1"}),
        }[request.path_params["kind"]]()

    for method in ("GET", "HEAD"):
        routes.route(method, "/v2/odd/{kind}", "public")(odd)
