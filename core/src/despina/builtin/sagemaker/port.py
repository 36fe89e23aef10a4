"""The SageMaker port. Probes and inference are the HTTP port's own routes, under SageMaker's paths."""

import functools
import re

import msgspec

from despina.builtin.sagemaker.models import HostedModels
from despina.builtin.sagemaker.settings import PREFIX, SageMakerSettings
from despina.plugins.errors import Code, Error
from despina.plugins.http import Buffer, Head, Refusal, Route
from despina.plugins.json_values import dumps
from despina.plugins.ports import PortContext
from despina.plugins.routes import AliasPort, read_body
from despina.plugins.settings import Options

_BINARY_TYPE = b"application/vnd.sagemaker-triton.binary+json"
_BINARY_HEADERS = b"Content-Type: " + _BINARY_TYPE + b";json-header-size=%d\r\n"
_TARGET_MODEL = b"x-amzn-sagemaker-target-model"
_MODEL_PATH = re.compile("/models/([^/]+)(/invoke)?")
_MAX_LOAD_BODY = 16 << 10
_GROUP = "model-repository"

# Runtimes have no common error for it, so the text decides.
_OUT_OF_MEMORY = re.compile(
    r"(?i:out of memory|failed to allocate memory|cannot allocate memory)|OutOfMemory|OUT_OF_MEMORY|\bOOM\b"
    r"|MemoryError|bad_alloc|_ALLOC_FAILED|No space left on device|--model-memory-budget-mb"
)


class _Load(msgspec.Struct):
    model_name: str
    url: str


class SageMakerPort(AliasPort):
    def __init__(self, context: PortContext, options: Options) -> None:
        super().__init__(context, options, _BINARY_TYPE)
        self._settings = settings = options[SageMakerSettings]
        self._default_model = settings.sagemaker_default_model
        self._models = HostedModels(self.admission.gateway, settings.sagemaker_models_root, self.forget_routes)

    async def prepare(self) -> None:
        if not self._default_model and len(ready := await self.ready_models()) == 1:
            self._default_model = ready[0]

    def route(self, route: Route) -> None:
        if route.path == "/ping":
            _require_method(route, "GET")
            self.forward(route, "GET", f"/v2/health/{self._settings.sagemaker_ping_mode}")
        elif route.path == "/invocations":
            _require_method(route, "POST")
            if not self._default_model:
                self.check_access("inference", route)
                raise Refusal(400, f"/invocations has no model; set {PREFIX}DEFAULT_MODEL_NAME to the one to invoke")
            self._invoke(route, self._default_model, self._settings.sagemaker_inference_type)
        elif route.path in ("/models", "/models/"):
            _require_method(route, "GET", "POST")
            self.handle(route, _GROUP, self._list if route.method == "GET" else self._load)
        elif (match := _MODEL_PATH.fullmatch(route.path)) is None:
            raise Refusal(400, "this port has /ping, /invocations, /models, /models/NAME and /models/NAME/invoke")
        elif match[2]:
            _require_method(route, "POST")
            self.check_access("inference", route)
            self._invoke(route, self._models.find(match[1]).name, "infer")
        else:
            _require_method(route, "GET", "DELETE")
            self.handle(
                route, _GROUP, functools.partial(self._get if route.method == "GET" else self._unload, match[1])
            )

    def _invoke(self, route: Route, model: str, action: str) -> None:
        self.forward(route, "POST", f"/v2/models/{model}/{action}")
        route.binary_headers = _BINARY_HEADERS

    def status_of(self, head: Head | None, refusal: Refusal) -> int:
        """A 507 makes SageMaker unload other models. A client's own words, echoed in a 400, must not."""
        from_hosted_model = refusal.status == 500 and head is not None and head.route.raw_path.startswith(b"/models/")
        return 507 if from_hosted_model and _OUT_OF_MEMORY.search(refusal.message) else refusal.status

    async def _load(self, head: Head, body: Buffer) -> bytes:
        if len(body) > _MAX_LOAD_BODY:
            raise Refusal(400, f"the body has {len(body)} bytes, but a load takes at most {_MAX_LOAD_BODY}")
        asked = read_body(body, _Load)
        target = head.fields.headers.get(_TARGET_MODEL, b"").decode(errors="replace")
        try:
            await self._models.load(asked.model_name, asked.url, target)
        except Error as error:
            if error.code is Code.ALREADY_EXISTS:
                raise Refusal(409, error.message) from None
            if error.message.startswith("failed to load") and _OUT_OF_MEMORY.search(error.message):
                raise Refusal(507, error.message) from None
            raise Refusal(400, error.message) from None
        return b""

    async def _unload(self, key: str, head: Head, body: Buffer) -> bytes:
        await self._models.unload(key)
        return b""

    async def _list(self, head: Head, body: Buffer) -> bytes:
        return dumps({"models": [self._entry(key) for key in self._models.loaded]})

    async def _get(self, key: str, head: Head, body: Buffer) -> bytes:
        return dumps(self._entry(key))

    def _entry(self, key: str) -> dict[str, str]:
        return {"modelName": key, "modelUrl": self._models.find(key).url}


def _require_method(route: Route, *methods: str) -> None:
    if route.method not in methods:
        route.reply_headers = f"Allow: {', '.join(methods)}\r\n".encode()
        raise Refusal(405, "Method Not Allowed")
