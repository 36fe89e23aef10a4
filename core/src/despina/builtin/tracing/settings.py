"""The flags that concern tracing, and the checks that they share with the trace routes."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.settings import refuse_unknown, setting

_FLAG = "--trace-config"
_LEVELS = ("TIMESTAMPS", "TENSORS")
_OLD_LEVELS = {"MIN": "TIMESTAMPS", "MAX": "TIMESTAMPS"}

DEFAULTS: dict[str, Any] = {"trace_level": ("OFF",), "trace_rate": 1000, "trace_count": -1, "log_frequency": 0}
"""What can be changed while the server runs, and for each model."""
_NUMBERS = {"rate": "trace_rate", "count": "trace_count", "triton,log-frequency": "log_frequency"}
_BATCHING = {"bsp_max_export_batch_size": 512, "bsp_schedule_delay": 5000, "bsp_max_queue_size": 2048}
_KEYS = (
    "mode",
    "level",
    "triton,file",
    *_NUMBERS,
    *(f"opentelemetry,{key}" for key in ("url", "resource", *_BATCHING)),
)


@dataclass(frozen=True)
class TraceSettings:
    """Tracing"""

    trace_config: tuple[str, ...] = setting(
        (),
        "level, rate, count, mode; triton,file and triton,log-frequency; opentelemetry,url, resource and bsp_*",
        value="[MODE,]KEY=VALUE",
    )
    trace_file: str = setting("", "the old spelling of --trace-config=triton,file=FILE", value="FILE")
    trace_level: tuple[str, ...] = setting((), "the old spelling of --trace-config=level=LEVEL", value="LEVEL")
    trace_rate: str = setting("", "the old spelling of --trace-config=rate=N", value="N")
    trace_count: str = setting("", "the old spelling of --trace-config=count=N", value="N")
    trace_log_frequency: str = setting("", "the old spelling of --trace-config=triton,log-frequency=N", value="N")

    def __post_init__(self) -> None:
        read_options(self)


@dataclass
class TraceOptions:
    """What the flags say."""

    mode: str = "triton"
    values: dict[str, Any] = field(default_factory=DEFAULTS.copy)
    file: str = ""
    url: str = ""
    resource: dict[str, str] = field(default_factory=dict)
    batching: dict[str, int] = field(default_factory=_BATCHING.copy)
    unused: list[str] = field(default_factory=list)
    """Options of the other mode."""

    def checked(self, key: str, given: Any) -> Any:
        """The value for one of `DEFAULTS`. gRPC sends every value as a list of strings."""
        items = list(given) if isinstance(given, (list, tuple)) else [given]
        if key == "trace_level":
            levels = _levels(items)
            if levels != ("OFF",) and self.mode == "triton" and not self.file:
                raise InvalidArgument(
                    "Attempting to set invalid trace setting :trace file name is not given; "
                    f"start the server with {_FLAG}=triton,file=FILE or {_FLAG}=mode=opentelemetry"
                )
            return levels
        value = _whole(key, items[0] if len(items) == 1 else given, -1 if key == "trace_count" else 0)
        if key == "trace_rate" and not value and self.mode == "triton":
            raise InvalidArgument("Attempting to set invalid trace setting :sample rate must be non-zero")
        return value


def read_options(settings: TraceSettings) -> TraceOptions:
    given = _given(settings)
    options = TraceOptions(mode=given.pop("mode", ["triton"])[-1].lower())
    if options.mode not in ("triton", "opentelemetry"):
        raise InvalidArgument(f"{_FLAG} has mode={quote(options.mode)} but takes triton or opentelemetry")
    options.unused = [key for key in given if key.rpartition(",")[0] not in ("", options.mode)]
    options.file = given.pop("triton,file", [""])[-1]
    for key, values in given.items():
        name = key.rpartition(",")[2]
        if key == "level":
            options.values["trace_level"] = options.checked("trace_level", values)
        elif key in _NUMBERS:
            options.values[_NUMBERS[key]] = options.checked(_NUMBERS[key], values[-1])
        elif name in _BATCHING:
            options.batching[name] = _whole(name, values[-1], 1)
        elif name == "url":
            options.url = _url(values[-1])
        else:
            options.resource = dict(map(_attribute, values))
    batching = options.batching
    batching["bsp_max_export_batch_size"] = min(batching["bsp_max_export_batch_size"], batching["bsp_max_queue_size"])
    return options


def _given(settings: TraceSettings) -> dict[str, list[str]]:
    """Every value of every key, with the old flags under the new keys."""
    given: dict[str, list[str]] = {}
    for item in settings.trace_config:
        key, equals, value = item.partition("=")
        if not equals:
            raise InvalidArgument(f"{_FLAG} is {quote(item)} but takes [MODE,]KEY=VALUE")
        given.setdefault(key.replace(" ", ""), []).append(value)
    refuse_unknown(_FLAG, given, _KEYS)
    old = {
        "triton,file": settings.trace_file,
        "rate": settings.trace_rate,
        "count": settings.trace_count,
        "triton,log-frequency": settings.trace_log_frequency,
    }
    levels = {"level": list(settings.trace_level)} if settings.trace_level else {}
    return {key: [str(value)] for key, value in old.items() if value != ""} | levels | given


def _levels(items: list[Any]) -> tuple[str, ...]:
    names = {_OLD_LEVELS.get(name := str(item).upper(), name) for item in items}
    if unknown := sorted(names - {"OFF", *_LEVELS}):
        raise InvalidArgument(f"invalid trace level {quote(unknown[0])}; it takes OFF, TIMESTAMPS or TENSORS")
    if "OFF" in names and len(names) > 1:
        raise InvalidArgument("Expect only one trace level 'OFF' is specified")
    return tuple(level for level in ("OFF", *_LEVELS) if level in names)


def _whole(key: str, given: Any, least: int) -> int:
    text = str(given).strip()
    if len(text) < 12 and text.isascii() and text.removeprefix("-").isdecimal() and least <= int(text) < 2**32:
        return int(text)
    raise InvalidArgument(f"Unable to parse '{key}', got: {quote(given)}; it takes a whole number from {least}")


def _url(text: str) -> str:
    """A URL may hold a password, so no message shows it."""
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts._replace(path=parts.path if parts.path.strip("/") else "/v1/traces").geturl()
    except ValueError:
        pass
    raise InvalidArgument(f"{_FLAG}=opentelemetry,url takes an HTTP address, such as http://localhost:4318/v1/traces")


def _attribute(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise InvalidArgument(f"{_FLAG}=opentelemetry,resource is {quote(text)} but takes KEY=VALUE")
    return key, value
