"""Runs a `model.py` inside a test, with no server."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from despina.backend import Call, Client, Context, Error, InvalidArgument, Metrics, NotFound, Response, suggest
from despina.testing import load_config
from despina_python.helpers import using_decoupled_model_transaction_policy
from despina_python.model import PythonModel
from despina_python.standin import OpenRequest, Surroundings, Target, Transport

__all__ = ["LocalModel"]


class LocalModel:
    """One initialized instance of the model in `folder`, for use in a `with` block. Failures raise `despina.Error`.

    `version` defaults to the highest. `config`, in Triton's JSON form, replaces config.pbtxt. `models` stands in for
    those that the model calls: each is a function from a dict of arrays to another, or a generator of them.
    """

    def __init__(
        self,
        folder: Path | str,
        *,
        version: int | None = None,
        config: Mapping[str, Any] | None = None,
        models: Mapping[str, Target] | None = None,
    ) -> None:
        folder = Path(folder).resolve()
        versions = [int(path.name) for path in folder.glob("*") if path.name.isdecimal() and path.is_dir()]
        if not versions:
            raise NotFound(f"{folder} has no version folder; give the model's folder, which holds 1/model.py")
        path = folder / str(max(versions) if version is None else version)
        written = load_config(folder, config)
        self._surroundings = Surroundings(models or {})
        context = Context(
            name=written["name"],
            version=int(path.name),
            path=path,
            config=written,
            client=Client(self._surroundings),
            metrics=Metrics(self._surroundings),
            logger=logging.getLogger("despina.models").getChild(written["name"]),
            file=path / (written["default_model_filename"] or "model.py"),
            instance=f"{written['name']}_0",
        )
        # As in the server, the model has one thread, which leaves the test's own free to read a stream or cancel it.
        self._thread = ThreadPoolExecutor(1, context.instance)
        self.config = load_config(folder, self._thread.submit(PythonModel.describe, context).result())
        """The config after `auto_complete_config`."""
        self._model = self._thread.submit(PythonModel, dataclasses.replace(context, config=self.config)).result()
        self.instance: Any = self._model.instance
        """The `TritonPythonModel` object."""
        self._submitted: list[OpenRequest] = []

    def __enter__(self) -> "LocalModel":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel what is still open, and run `finalize`."""
        for request in self._submitted:
            request.cancelled = True  # type: ignore[attr-defined]
        with self._thread:
            self._thread.submit(self._model.close).result()

    def infer(self, inputs: Mapping[str, Any], **options: Any) -> Response:
        """Run one request. The options are those of `despina.Client.submit`, such as `parameters` and `outputs`."""
        return self.batch([inputs], **options)[0].result()

    def stream(self, inputs: Mapping[str, Any], **options: Any) -> Call:
        """Start one request to a decoupled model. Iterate over the result, or `cancel` it."""
        return self.batch([inputs], streaming=True, **options)[0]

    def batch(self, requests: Iterable[Mapping[str, Any]], **options: Any) -> list[Call]:
        """Give several requests to one call of `execute`. Each has a `result()`, or responses to iterate over."""
        if using_decoupled_model_transaction_policy(self.config) and not options.get("streaming"):
            raise InvalidArgument(f"model '{self.config['name']}' is decoupled; use stream, or streaming=True")
        collector = _Collector(self.config)
        calls = [Client(collector).submit(self.config["name"], inputs, **options) for inputs in requests]
        self._submitted = [request for request in self._submitted if not request.ended] + collector.requests
        self._thread.submit(self._execute, collector.requests)
        return calls

    def ready(self) -> bool:
        """What a readiness probe would make of `is_ready`."""
        return self._model.ready()

    def metric(self, name: str, /, **labels: str) -> float | list[float]:
        """A custom metric's value, or a histogram's observations."""
        values = dict(self._surroundings.values)
        if (series := (name, frozenset(labels.items()))) not in values:
            hint = suggest(name, {known for known, _ in values} - {name})
            raise NotFound(f"the model has no metric '{name}' with labels {labels}{hint}")
        value: float | list[float] = values[series]
        return value

    def _execute(self, requests: list[Any]) -> None:
        try:
            responses = self._model.execute(requests) or [None] * len(requests)
        except Error as error:
            responses = [Response(error=error) for _ in requests]
        for request, response in zip(requests, responses, strict=True):
            if response is not None and not request.ended:
                try:
                    request.respond(response)
                except Error as error:
                    request.fail(error)
        if again := [request for request in requests if request.rescheduled and not request.ended]:
            for request in again:
                request.rescheduled = False
            self._thread.submit(self._execute, again)


class _Collector(Transport):
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self.requests: list[OpenRequest] = []

    def submit(self, request: Any, callback: Callable[[Response], None]) -> None:
        self.requests.append(OpenRequest(request, callback, self._config))
