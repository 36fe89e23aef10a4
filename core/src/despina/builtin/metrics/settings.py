"""The flags that concern metrics."""

from collections.abc import Iterable
from dataclasses import dataclass

from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.settings import SWITCHES, refuse_unknown, scoped_pairs, setting

_FLAG = "--metrics-config"


@dataclass(frozen=True)
class MetricsSettings:
    """Metrics"""

    allow_metrics: bool = setting(True, "serve Prometheus metrics")
    metrics_address: str = setting("", "their address, in place of the HTTP address", value="ADDRESS")
    metrics_port: int = setting(8002, "their port; 0 picks a free one", most=65535)
    allow_cpu_metrics: bool = setting(True, "report the machine's CPU and memory use, and each model's memory")
    metrics_interval_ms: int = setting(2000, "how long a reading of the CPUs and GPUs is reused", least=1)
    metrics_config: tuple[str, ...] = setting(
        (),
        "counter_latencies, summary_latencies, summary_quantiles, histogram_latencies, histograms",
        value="KEY=VALUE",
    )

    def __post_init__(self) -> None:
        read_config(self.metrics_config)


@dataclass(frozen=True)
class MetricsConfig:
    """What `--metrics-config` says."""

    counter_latencies: bool = True
    summary_latencies: bool = False
    summary_quantiles: tuple[float, ...] = (0.5, 0.9, 0.95, 0.99, 0.999)
    histogram_latencies: bool = False
    histograms: bool = True


def read_config(items: Iterable[str]) -> MetricsConfig:
    scopes = scoped_pairs(_FLAG, items, "KEY=VALUE")
    given = {f"{scope},{key}".lstrip(","): value for scope, pairs in scopes.items() for key, value in pairs.items()}
    refuse_unknown(_FLAG, given, MetricsConfig.__dataclass_fields__)
    quantiles = given.pop("summary_quantiles", None)
    return MetricsConfig(
        summary_quantiles=MetricsConfig.summary_quantiles if quantiles is None else _quantiles(quantiles),
        **{key: _switch(key, value) for key, value in given.items()},
    )


def _switch(key: str, text: str) -> bool:
    if (value := SWITCHES.get(text.strip().lower())) is None:
        raise InvalidArgument(f"{_FLAG} has {key}={quote(text)} but takes true or false")
    return value


def _quantiles(text: str) -> tuple[float, ...]:
    """Ranks are exact here, so each quantile's tolerated error is only checked."""
    try:
        pairs = [[float(number) for number in item.split(":", 1)] for item in text.split(",")]
    except ValueError:
        pairs = []
    if not pairs or not all(0 <= number <= 1 for pair in pairs for number in pair):
        raise InvalidArgument(
            f"{_FLAG} has summary_quantiles={quote(text)} but takes QUANTILE:ERROR,... with each from 0 to 1, "
            "such as 0.5:0.05,0.99:0.001"
        )
    return tuple(sorted({pair[0] for pair in pairs}))
