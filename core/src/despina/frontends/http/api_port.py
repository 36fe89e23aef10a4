"""The HTTP port. Probes and direct routes run by callbacks, and FastAPI gets the rest."""

import functools
import re

from despina.base.client import Client
from despina.base.errors import explained
from despina.discovery.manager import PluginManager
from despina.frontends.http.app import build_app
from despina.frontends.http.asgi import run_application
from despina.frontends.http.connection import Connection
from despina.frontends.http.extension_gateway import ExtensionGateway
from despina.frontends.http.extensions import extension_at, load_extensions, refusal_body
from despina.frontends.http.head import Head, Route
from despina.frontends.http.origins import Origins, preflight_headers
from despina.frontends.http.port import Port
from despina.frontends.http.replies import Refusal
from despina.frontends.inference import Forwarder
from despina.frontends.net.access import ANY_GROUP
from despina.frontends.net.port import PortContext
from despina.frontends.settings import AccessSettings, HttpSettings, SettingGroups
from despina.protocol.plan import Buffer

_READY = re.compile("/v2/models/([^/]+)(?:/versions/([0-9]+))?/ready")
_ANONYMOUS_BODY = 16 << 10


class ApiPort(Port):
    """Owns the routes and the FastAPI application of one process, and decides which of them gets a request."""

    def __init__(self, context: PortContext, options: SettingGroups, plugins: PluginManager) -> None:
        super().__init__(context)
        http, pages = options[HttpSettings], options[AccessSettings]
        self.max_body = http.http_max_input_size
        self._origins = Origins(pages.cors_origin, pages.allowed_host, loopback=context.loopback)
        self._forwarder = Forwarder(http.http_header_forward_pattern, self.admission.access)
        self._extensions = load_extensions(plugins, Client(ExtensionGateway(self.admission.gateway)))
        app, self._routes = build_app(self, context.endpoints, self._extensions, plugins)
        self._application = functools.partial(run_application, app)
        console = any(extension.spec.prefix == "/ui" for extension in self._extensions)
        docs = any(getattr(route, "path", "") == "/docs" for route in app.routes)
        self.page = " ".join(path for path, served in (("/ui/", console), ("/docs", docs)) if served)

    def _check_caller(self, route: Route) -> None:
        route.reply_headers = self._origins.check(route)
        if not self.allows(ANY_GROUP, route):
            # Some routes check the caller's rights only once the body has been read, and open ones never do.
            route.max_body, route.is_anonymous = min(_ANONYMOUS_BODY, self.max_body), True

    def route(self, route: Route) -> None:
        self._check_caller(route)
        method, path, headers = route.method, route.path, route.headers
        if method == "OPTIONS" and b"access-control-request-method" in headers and b"origin" in headers:
            route.action, route.counted = _preflight, False
        elif method == "GET" and path in self.probes:
            self.check_access("health", route)
            route.action, route.counted = self.probes[path], False
        elif not path.isprintable():
            raise Refusal(404, "Not Found")
        else:
            self._origins.check_host(route)
            route.action = route.application = self._application
            route.counted = method != "GET" or not _READY.fullmatch(path)
            if self._forwarder.active:
                route.forwards = self._forwarder.parameters
            self._route_directly(route)
            if route.action is self._application and (extension := extension_at(self._extensions, path)) is not None:
                self.check_access(extension.spec.group, route)

    def _route_directly(self, route: Route) -> None:
        for direct in self._routes.direct_routes:
            if direct.method == route.method and (match := direct.pattern.fullmatch(route.path)):
                route.is_direct = True
                self.check_access(direct.group, route)
                try:
                    route.action = direct.choose(route, match.groupdict()) or self._application
                except Refusal:
                    raise
                except Exception as error:
                    raise explained(error) from None
                route.is_direct = route.action is not self._application
                return

    def check_long_body(self, head: Head) -> Refusal | None:
        try:
            self.check_access(ANY_GROUP, head.route)
        except Refusal as refusal:
            return refusal.with_traceback(None)
        return super().check_long_body(head)

    def error_body(self, head: Head | None, refusal: Refusal) -> bytes:
        return refusal_body(self._extensions, "" if head is None or head.route.is_direct else head.route.path, refusal)


def _preflight(connection: Connection, head: Head, body: Buffer) -> None:
    connection.reply(200, preflight_headers(head.fields), b"")
