"""What the server does for a model: logging, metrics and model control."""

import enum
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from despina import backend
from despina_python.arguments import member, real, switch
from despina_python.errors import TritonModelException, as_model_exception, text
from despina_python.scope import find_scope, need_scope


class LogLevel(enum.IntEnum):
    INFO = 0
    WARNING = 1
    ERROR = 2
    VERBOSE = 3


_LEVELS = (logging.INFO, logging.WARNING, logging.ERROR, logging.DEBUG)


def _log(message: object, level: int) -> None:
    scope = find_scope()
    logger = logging.getLogger("despina.python") if scope is None else scope.context.logger
    shown = message.decode(errors="replace") if isinstance(message, bytes) else message
    logger.log(_LEVELS[member(level, "level", LogLevel)], "%s", shown, stacklevel=3)


class Logger:
    """Writes to the server's log, under the model's name."""

    LogLevel = LogLevel
    INFO = LogLevel.INFO
    WARNING = LogLevel.WARNING
    ERROR = LogLevel.ERROR
    VERBOSE = LogLevel.VERBOSE

    @staticmethod
    def log(message: object, level: int = INFO) -> None:
        _log(message, level)

    @staticmethod
    def log_info(message: object) -> None:
        _log(message, LogLevel.INFO)

    @staticmethod
    def log_warn(message: object) -> None:
        _log(message, LogLevel.WARNING)

    @staticmethod
    def log_error(message: object) -> None:
        _log(message, LogLevel.ERROR)

    @staticmethod
    def log_verbose(message: object) -> None:
        _log(message, LogLevel.VERBOSE)


class MetricKind(enum.IntEnum):
    COUNTER = 0
    GAUGE = 1
    HISTOGRAM = 2


_KINDS: tuple[Literal["counter", "gauge", "histogram"], ...] = ("counter", "gauge", "histogram")


class Metric:
    """One series. All objects with the same name and labels share it, and it lasts as long as its family."""

    def __init__(self, series: backend.Metric) -> None:
        self._series = series

    def increment(self, value: float) -> None:
        with as_model_exception("Failed to increment metric value: "):
            self._series.add(real(value, "value"))

    def set(self, value: float) -> None:
        with as_model_exception("Failed to set metric value: "):
            self._series.set(real(value, "value"))

    def observe(self, value: float) -> None:
        with as_model_exception("Failed to observe metric value: "):
            self._series.observe(real(value, "value"))

    def value(self) -> float:
        with as_model_exception("Failed to get metric value: "):
            return self._series.value()

    def __del__(self) -> None:
        self._series.close()


_Metric = Metric


class MetricFamily:
    """A custom metric's name, help text and kind."""

    COUNTER = MetricKind.COUNTER
    GAUGE = MetricKind.GAUGE
    HISTOGRAM = MetricKind.HISTOGRAM

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        self._name = text(name, "a metric's name")
        self._description = text(description, "a metric's description")
        self._kind = _KINDS[member(kind, "kind", MetricKind)]
        self._scope = need_scope("MetricFamily")
        # Kept, so that `family.Metric(labels).increment(1)` counts on, though the model drops the object each time.
        self._metrics: dict[object, _Metric] = {}
        with as_model_exception("Error when creating MetricFamily: "):
            self._scope.context.metrics.declare(self._kind, self._name, self._description)

    def Metric(self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None) -> _Metric:
        """The series with these labels. A histogram, and only a histogram, needs `buckets` in ascending order."""
        if (buckets is None) == (self._kind == "histogram"):
            fault = "Missing required buckets" if buckets is None else "Unexpected buckets found"
            raise TritonModelException(f"Failed to create metric. {fault}. '{self._name}' is a {self._kind}.")
        if labels is not None and not isinstance(labels, Mapping):
            raise TritonModelException("Failed to create metric. Labels must be a dictionary.")
        if buckets is not None and not isinstance(buckets, Iterable):
            raise TritonModelException("Failed to create metric. Buckets must be a list.")
        edges = () if buckets is None else tuple(real(edge, "a bucket") for edge in buckets)
        key = (frozenset((str(name), str(value)) for name, value in (labels or {}).items()), edges)
        if key not in self._metrics:
            metrics = self._scope.context.metrics
            with as_model_exception("Error when creating Metric: "):
                series = metrics.series(self._kind, self._name, self._description, labels=labels, buckets=edges)
            self._metrics[key] = _Metric(series)
        return self._metrics[key]


def get_model_dir() -> str:
    """The folder of the model's version."""
    return str(need_scope("get_model_dir").context.path)


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    """Load or reload a model, in explicit mode. `config` is JSON, and `files` has keys like `file:1/model.onnx`."""
    client = need_scope("load_model").context.client
    name, files = text(model_name, "model_name"), {} if files is None else files
    if not isinstance(files, Mapping):
        raise TritonModelException(
            f"failed to load model '{name}', files should be a dictionary of file paths and file contents"
        )
    # `bytes` alone would take a number for a length.
    uploads = {text(path, "a path").removeprefix("file:"): bytes(memoryview(data)) for path, data in files.items()}
    with as_model_exception("Failed to load model: "):
        client.load(name, config=text(config, "config"), files=uploads)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    client = need_scope("unload_model").context.client
    with as_model_exception("Failed to unload model: "):
        client.unload(text(model_name, "model_name"), dependents=switch(unload_dependents, "unload_dependents"))


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    client = need_scope("is_model_ready").context.client
    name = text(model_name, "model_name")
    version = str(model_version) if isinstance(model_version, int) else text(model_version, "model_version")
    with as_model_exception("Failed to check model readiness: "):
        # With no name, the client would answer for the whole server.
        return bool(name) and client.ready(name, version)
