"""The paths, and what the OpenAPI document says of them."""

import contextlib
import functools
from typing import Any
from urllib.parse import quote

from fastapi import Request

from despina.plugins.access import PUBLIC
from despina.plugins.endpoints import MODEL_PATHS
from despina.plugins.errors import Error
from despina.plugins.gateway import ModelDescription, ModelMetadata, ModelReady, RepositoryIndex
from despina.plugins.http import Action, Route, choose_coding
from despina.plugins.routes import Routes, named_model
from despina_predict import openapi
from despina_predict.codec import Codecs
from despina_predict.model import Model
from despina_predict.prediction import Target
from despina_predict.query import read_query

_V1_PATHS = [path.replace("/v2/", "/v1/") for path in MODEL_PATHS]


def add_routes(routes: Routes) -> None:
    codecs = Codecs()

    def choose(route: Route, path: dict[str, str], *, v1: bool) -> Action:
        route.coding = choose_coding(route.text(b"accept-encoding"))
        query, coding = read_query(route.query, v1=v1), route.text(b"content-encoding").lower()
        return Target(codecs, path["model"], path.get("version", ""), query, coding).predict

    routes.direct("POST", MODEL_PATHS, "inference", functools.partial(choose, v1=False), suffix="/predict")
    routes.direct("POST", _V1_PATHS, "inference", functools.partial(choose, v1=True), suffix=":predict")

    # OpenAI's API has the same path. Where that is served, its answer has these fields too.
    if "/v1" not in routes.prefixes:

        @routes.route("GET", _V1_PATHS[0], "metadata")
        async def model_status(request: Request) -> dict[str, Any]:
            """Whether a model is ready, as KServe v1 says it."""
            name, _ = named_model(request)
            await routes.call(ModelMetadata(name))  # It says why a model is unknown.
            return {"name": name, "ready": await routes.call(ModelReady(name))}

    async def describe_templates(document: dict[str, Any]) -> None:
        for path, v1_path in zip(MODEL_PATHS, _V1_PATHS, strict=True):
            for template, v1 in ((f"{path}/predict", False), (f"{v1_path}:predict", True)):
                template = template.replace(":digits", "")
                document["paths"][template] = {"post": openapi.any_model(template, v1=v1)}

    async def describe_models(document: dict[str, Any]) -> None:
        for name in dict.fromkeys(row["name"] for row in await routes.call(RepositoryIndex(only_ready=True))):
            with contextlib.suppress(Error):  # It has been unloaded meanwhile.
                description = await routes.call(ModelDescription(name))
                model = Model.of(name, "", description["metadata"], description["config"])
                document["paths"][f"/v2/models/{quote(name)}/predict"] = {"post": openapi.one_model(model)}

    routes.describe(PUBLIC, describe_templates)
    routes.describe("metadata", describe_models)
