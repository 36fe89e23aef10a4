"""The Vertex AI port. The platform lets only two paths through, so a header names any other route."""

import re
from urllib.parse import unquote

from despina.builtin.vertex_ai.settings import VertexSettings, route_pattern
from despina.plugins.errors import InvalidArgument, quote, suggest
from despina.plugins.gateway import ModelReady
from despina.plugins.http import Buffer, Head, Refusal, Route
from despina.plugins.metrics import CONTENT_TYPE, MetricsPage
from despina.plugins.ports import PortContext
from despina.plugins.routes import AliasPort
from despina.plugins.settings import Options

_BINARY_TYPE = b"application/vnd.vertex-ai-triton.binary+json"
_REDIRECT = b"x-vertex-ai-triton-redirect"

_MODEL = "v2/models/[^/]+(/versions/[0-9]+)?"
_REGION = "v2/(system|cuda)sharedmemory(/region/[^/]+)?"
_GET = re.compile(f"v2|v2/health/(live|ready)|{_MODEL}(/(ready|config|stats))?|{_REGION}/status")
_POST = re.compile(f"{_MODEL}/infer|v2/repository(/[^/]+)?/index")
# Whoever may ask for a prediction reaches this port, and a change would reach only one replica.
_CHANGES = re.compile(f"v2/repository(/[^/]+)?/models/[^/]+/(un)?load|{_REGION}/(un)?register")


class VertexPort(AliasPort):
    routing_headers = (_REDIRECT,)

    def __init__(self, context: PortContext, options: Options) -> None:
        super().__init__(context, options, _BINARY_TYPE)
        settings = options[VertexSettings]
        self._default_model = settings.vertex_ai_default_model
        self._paths = {
            "GET": route_pattern(settings, "vertex_ai_health_route"),
            "POST": route_pattern(settings, "vertex_ai_predict_route"),
        }

    async def prepare(self) -> None:
        name, ready = self._default_model, await self.ready_models()
        if name and not await self.admission.gateway.call(ModelReady(name)):
            raise InvalidArgument(
                f"--vertex-ai-default-model is {quote(name)}, which is not ready{suggest(name, ready)}"
            )
        if not name and len(ready) != 1:
            found = f"several are ready ({', '.join(ready)})" if ready else "none is ready"
            raise InvalidArgument(f"the predict route needs one model, and {found}; set --vertex-ai-default-model")
        self._default_model = name or ready[0]

    def route(self, route: Route) -> None:
        methods = [method for method, path in self._paths.items() if path.fullmatch(route.path)]
        if not methods:
            raise Refusal(400, "this port has only the paths in AIP_HEALTH_ROUTE and AIP_PREDICT_ROUTE")
        if route.method not in methods:
            route.reply_headers = f"Allow: {', '.join(methods)}\r\n".encode()
            raise Refusal(405, "Method Not Allowed")
        if route.method == "GET":
            self.forward(route, "GET", "/v2/health/ready")
        elif redirect := route.headers.get(_REDIRECT):
            self._redirect(route, unquote(redirect))
        else:
            self.forward(route, "POST", f"/v2/models/{self._default_model}/infer")

    def _redirect(self, route: Route, path: str) -> None:
        if path == "metrics":
            self.handle(route, "metrics", self._metrics, f"Content-Type: {CONTENT_TYPE}\r\n".encode())
        elif _GET.fullmatch(path):
            self.forward(route, "GET", f"/{path}")
        elif _POST.fullmatch(path):
            self.forward(route, "POST", f"/{path}")
        elif _CHANGES.fullmatch(path):
            raise Refusal(403, "models and shared memory cannot be changed through the Vertex AI port")
        else:
            raise Refusal(
                400,
                f"X-Vertex-Ai-Triton-Redirect is {quote(path)} but takes a path with no leading slash, such as "
                "metrics, v2/models/NAME or v2/models/NAME/infer",
            )

    async def _metrics(self, head: Head, body: Buffer) -> bytes:
        return await self.admission.gateway.call(MetricsPage())
