"""The routes for operators that Triton's OpenAI frontend has: readiness, metrics, loading and unloading."""

from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from despina import Code, Error
from despina.plugins.errors import InvalidArgument, NotFound, quote
from despina.plugins.gateway import LoadModel, RepositoryIndex, ServerReady, UnloadModel
from despina.plugins.http import Connection, Head
from despina.plugins.metrics import CONTENT_TYPE, MetricsPage
from despina.plugins.routes import Routes
from despina_openai.errors import body
from despina_openai.plugin import SharesMetrics
from despina_openai.routes import model_card

_LOAD, _UNLOAD = "/v1/models/{model}/load", "/v1/models/{model}/unload"


def add_operations(routes: Routes) -> None:
    @routes.route("GET", "/health/ready", "health")
    async def health_ready(request: Request) -> Response:
        """The same as /v2/health/ready."""
        return Response(status_code=200 if await routes.call(ServerReady()) else 400)

    @routes.route("GET", "/metrics", "statistics")
    async def metrics(request: Request) -> Response:
        """The metrics of the models and the machine, in Prometheus's text format."""
        if not await routes.call(SharesMetrics()):
            raise NotFound("this port has no metrics: they are turned off, or --metrics-address keeps them elsewhere")
        return Response(await routes.call(MetricsPage()), headers={"Content-Type": CONTENT_TYPE})

    async def change(name: str, call: LoadModel | UnloadModel, answer: object) -> object:
        try:
            loaded = any(row["name"] == name for row in await routes.call(RepositoryIndex(only_ready=True)))
            if loaded == isinstance(call, LoadModel):
                raise InvalidArgument(f"model {quote(name)} is {'already' if loaded else 'not'} loaded")
            await routes.call(call)
        except Error as error:
            status = 500 if error.code in (Code.INTERNAL, Code.UNKNOWN) else 400
            # OpenAI's clients read `error`, and those of Triton's frontend `detail`.
            return JSONResponse(body(status, error.message) | {"detail": error.message}, status)
        return answer

    @routes.route("POST", _LOAD, "model-repository")
    async def load_model(request: Request) -> object:
        """Load a model that is not loaded, and describe it."""
        name = request.path_params["model"]
        return await change(name, LoadModel(name), model_card(name))

    @routes.route("POST", _UNLOAD, "model-repository")
    async def unload_model(request: Request) -> object:
        """Unload a model that is loaded."""
        name = request.path_params["model"]
        return await change(name, UnloadModel(name), {"status": "success", "model": name})

    # Only a direct route escapes the group of its prefix, and an administrator's key need not allow inference.
    routes.direct("POST", [_LOAD, _UNLOAD], "model-repository", lambda route, names: _pass_on)


def _pass_on(connection: Connection, head: Head, data: Any) -> None:
    head.route.application(connection, head, data)
