"""`Server`, and the dictionary of its models."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

from despina_embed.enums import MetricFormat
from despina_embed.options import Options, check_types
from despina_embed.server import EmbeddedServer
from tritonserver import _metrics
from tritonserver._errors import InvalidArgumentError, UnavailableError, triton_errors
from tritonserver._logs import calling_back, python_log_settings
from tritonserver._model import Model


class ModelDictionary(dict[tuple[str, int], Model]):
    """The index, by name and version. A name alone gives a `Model` whose version the server chooses."""

    def __init__(self, server: "Server", index: list[dict[str, str]]) -> None:
        super().__init__()
        self._server = server
        for row in index:
            model = Model(server, row["name"], int(row.get("version", -1)), row.get("state"), row.get("reason"))
            self[model.name, model.version] = model

    def __getitem__(self, key: str | tuple[str, int]) -> Model:
        name, version = (key, -1) if isinstance(key, str) else key
        if (name, version) in self:
            return super().__getitem__((name, version))
        if version == -1 and any(name == known for known, _ in self):
            return Model(self._server, name)
        raise KeyError(f"unknown model: {key!r}")


class Server:
    """An inference server in this process. It opens no port; `tritonfrontend` does that."""

    def __init__(self, options: Options | None = None, **fields: Any) -> None:
        """`fields` are those of `Options`."""
        if options is None:
            options = Options(**fields)
        self.options = dataclasses.replace(options, **fields) if fields else options
        self._server: EmbeddedServer | None = None
        self._undo = contextlib.ExitStack()

    def _running(self) -> EmbeddedServer:
        if self._server is None:
            raise InvalidArgumentError("Server not started")
        return self._server

    @triton_errors()
    def start(
        self, wait_until_ready: bool = False, polling_interval: float = 0.1, timeout: float | None = None
    ) -> Self:
        """Load the models that the options ask for, and return this server."""
        if self._server is not None:
            raise InvalidArgumentError("Server already started")
        check_types(self.options)
        server = EmbeddedServer(self.options, plugins=[_metrics], **python_log_settings(self.options))
        with contextlib.ExitStack() as undo:
            undo.enter_context(calling_back(self.options))
            server.launch()
            undo.callback(server.close)
            self._server, self._undo = server, undo.pop_all()
        if wait_until_ready and not _wait(self.ready, polling_interval, timeout):
            raise UnavailableError(f"Timeout before ready: the server was not ready within {timeout} s")
        return self

    def stop(self) -> None:
        """Give the accepted requests up to `exit_timeout` to finish, and unload the models. `start` may follow."""
        self._running()
        self._server = None
        self._undo.close()

    def live(self) -> bool:
        return self._running().live()

    @triton_errors()
    def ready(self) -> bool:
        return self._running().ready()

    @triton_errors()
    def metadata(self) -> dict[str, Any]:
        return self._running().server_metadata()

    @triton_errors()
    def metrics(self, metric_format: MetricFormat = MetricFormat.PROMETHEUS) -> str:
        if metric_format != MetricFormat.PROMETHEUS:
            raise InvalidArgumentError(f"unknown metrics format {metric_format!r}")
        return self._running().metrics_page()

    def model(self, model_name: str, model_version: int = -1) -> Model:
        """It does not check that there is such a model."""
        self._running()
        return Model(self, model_name, model_version)

    @triton_errors()
    def models(self, exclude_not_ready: bool = False) -> ModelDictionary:
        return ModelDictionary(self, self._running().index(ready=exclude_not_ready))

    @triton_errors()
    def load(self, model_name: str, parameters: Mapping[str, str | int | bool | bytes] | None = None) -> Model:
        """Load or reload a model, and wait for it. The parameters are `config`, and `file:PATH` for each file."""
        self._running().load_with_parameters(model_name, parameters or {})
        return Model(self, model_name)

    @triton_errors()
    def unload(
        self,
        model: str | Model,
        unload_dependents: bool = False,
        wait_until_unloaded: bool = False,
        polling_interval: float = 0.1,
        timeout: float | None = None,
    ) -> None:
        """A wait that runs out raises nothing."""
        server, name = self._running(), model if isinstance(model, str) else model.name
        server.unload(name, dependents=unload_dependents)

        def unloaded() -> bool:
            return all(row.get("state") != "UNLOADING" for row in server.index() if row["name"] == name)

        if wait_until_unloaded:
            _wait(unloaded, polling_interval, timeout)

    @triton_errors()
    def register_model_repository(self, repository_path: str, name_mapping: Mapping[str, str] | None = None) -> None:
        """`name_mapping` gives the model in a folder another name."""
        self._running().register_repository(repository_path, name_mapping)

    @triton_errors()
    def unregister_model_repository(self, repository_path: str) -> None:
        self._running().unregister_repository(repository_path)

    @triton_errors()
    def poll_model_repository(self) -> None:
        self._running().poll_once()


def _wait(condition: Callable[[], bool], interval: float, timeout: float | None) -> bool:
    """Whether the condition came true in time."""
    started = time.monotonic()
    while not condition():
        if timeout is not None and time.monotonic() - started >= timeout:
            return False
        time.sleep(interval)
    return True
