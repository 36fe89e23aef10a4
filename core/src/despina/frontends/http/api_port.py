"""The HTTP port. Inference and probes take the short cut, and FastAPI gets the rest."""

import re

from despina.frontends.access import Denied
from despina.frontends.endpoints import Endpoint
from despina.frontends.gate import AdmissionController, Forwarder
from despina.frontends.http import inference
from despina.frontends.http.app import build_app
from despina.frontends.http.asgi import Application
from despina.frontends.http.connection import Connection
from despina.frontends.http.extensions import Extension, extension_at, refusal_body
from despina.frontends.http.head import Head, Route
from despina.frontends.http.origins import Origins, preflight_headers
from despina.frontends.http.port import Port
from despina.frontends.http.replies import Refusal
from despina.frontends.http.routing import check_access, denial
from despina.frontends.settings import HttpSettings
from despina.protocol.compression import choose_coding
from despina.protocol.plan import Buffer

_INFER, _READY = (re.compile(f"/v2/models/([^/]+)(?:/versions/([0-9]+))?/{end}") for end in ("infer", "ready"))
_FORWARDING = ("/infer", "/generate", "/generate_stream")
_ANONYMOUS_BODY = 16 << 10


class ApiPort(Port):
    def __init__(
        self,
        gate: AdmissionController,
        settings: HttpSettings,
        origins: Origins,
        endpoints: list[Endpoint],
        extensions: list[Extension],
    ) -> None:
        super().__init__(gate)
        self.max_body = settings.http_max_input_size
        self._origins = origins
        self._forwarder = Forwarder(settings.http_header_forward_pattern, gate.access)
        self._extensions = extensions
        self._application = Application(build_app(gate, self.max_body, endpoints, extensions))

    def route(self, route: Route) -> None:
        route.reply_headers = self._origins.check(route)
        try:
            self.gate.access.rights(route.headers)
        except Denied:
            # Some routes check the caller's rights only once the body has been read, and open ones never do.
            route.max_body, route.is_anonymous = min(_ANONYMOUS_BODY, self.max_body), True
        method, path, headers = route.method, route.path, route.headers
        if method == "OPTIONS" and b"access-control-request-method" in headers and b"origin" in headers:
            route.action, route.counted = _preflight, False
        elif method == "GET" and path in self.probes:
            check_access(self.gate, "health", route)
            route.action, route.counted = self.probes[path], False
        elif not path.isprintable():
            raise Refusal(404, "Not Found")
        else:
            self._origins.check_host(route)
            route.action = route.application = self._application
            route.counted = method != "GET" or not _READY.fullmatch(path)
            if method == "POST" and path.endswith(_FORWARDING) and self._forwarder.active:
                route.forwards = self._forwarder.parameters
            if method == "POST" and (match := _INFER.fullmatch(path)):
                check_access(self.gate, "inference", route)
                self._route_inference(route, match[1], match[2] or "")
            elif (extension := extension_at(self._extensions, path)) is not None:
                check_access(self.gate, extension.spec.group, route)

    def _route_inference(self, route: Route, model: str, version: str) -> None:
        route.model, route.version, route.takes_tensors = model, version, True
        route.coding = choose_coding(route.text(b"accept-encoding"))
        # A compressed request needs a thread.
        if route.text(b"content-encoding").lower() in ("", "identity"):
            route.action = inference.infer

    def check_long_body(self, head: Head) -> Refusal | None:
        try:
            self.gate.access.rights(head.route.headers)
        except Denied as denied:
            return denial(self.gate, denied)
        return super().check_long_body(head)

    def error_body(self, head: Head | None, refusal: Refusal) -> bytes:
        return refusal_body(self._extensions, "" if head is None else head.route.path, refusal)

    def close(self) -> None:
        super().close()
        self._application.cancel()


def _preflight(connection: Connection, head: Head, body: Buffer) -> None:
    connection.reply(200, preflight_headers(head.fields), b"")
