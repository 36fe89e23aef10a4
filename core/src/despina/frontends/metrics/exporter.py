"""Gathers every series into a page when Prometheus asks, in slices so that inference goes on meanwhile."""

import asyncio
import collections
import itertools
import math
from collections.abc import Callable, Iterator
from time import monotonic

from despina.base.records import Request
from despina.discovery.specs import hookimpl
from despina.engine.engine import Engine
from despina.engine.execution.model_version import ModelVersion
from despina.frontends.metrics.machine import Machine, Reading
from despina.frontends.metrics.models import prepare, time_first_responses, write_model
from despina.frontends.metrics.page import Family, Page, label_text
from despina.frontends.metrics.settings import MetricsSettings, read_options

_SLICE = 0.0005  # Seconds of work between turns of the loop.

_REFUSED = Family("despina_requests_refused_total", "counter", "Requests turned away before they reached a model")
_REFUSALS = list(itertools.product(("http", "grpc"), ("overload", "access", "connections")))


class Exporter:
    """Build it before the engine starts."""

    def __init__(self, engine: Engine, settings: MetricsSettings) -> None:
        self.refused: collections.Counter[tuple[str, str]] = collections.Counter(dict.fromkeys(_REFUSALS, 0))
        """By protocol and reason. They start at 0, because Prometheus would miss a series' first rise."""
        self._engine = engine
        self._options = read_options(settings.metrics_config)
        self._machine = Machine(settings.allow_cpu_metrics, engine.gpus if settings.allow_gpu_metrics else ())
        self._interval = settings.metrics_interval_ms / 1000
        self._readings: list[Reading] = []
        self._read_at = -math.inf
        self._turn = asyncio.Lock()
        self._on = settings.allow_metrics

    @hookimpl
    def despina_config_fields(self) -> list[str]:
        return ["model_metrics"]

    @hookimpl
    def despina_model_loaded(self, model: ModelVersion) -> None:
        if self._on:
            prepare(model, self._options)

    @hookimpl
    def despina_intercept(
        self, model: ModelVersion, next: Callable[[Request], None]
    ) -> Callable[[Request], None] | None:
        return time_first_responses(model, next) if self._options.histogram_latencies and model.decoupled else None

    async def render(self) -> bytes:
        # Scrapes take turns, so that many at once slow inference no more than one does.
        async with self._turn:
            if monotonic() - self._read_at >= self._interval:
                self._readings = await asyncio.to_thread(self._machine.read)
                self._read_at = monotonic()
            page = Page()
            due = monotonic() + _SLICE
            for _ in self._write(page):
                if monotonic() > due:
                    await asyncio.sleep(0)
                    due = monotonic() + _SLICE
            return page.text()

    def _write(self, page: Page) -> Iterator[None]:
        """Yields wherever it may be interrupted."""
        engine = self._engine
        for model in list(engine.registry):
            write_model(page, model, self._options)
            yield
        for (protocol, reason), count in sorted(self.refused.items()):
            page.sample(_REFUSED, label_text({"protocol": protocol, "reason": reason}), count)
        for sample in engine.plugins.collect_items("despina_metrics"):
            page.sample(Family(sample.name, sample.kind, sample.help), label_text(sample.labels), sample.value)
        for reading in self._readings:
            page.sample(*reading)
        for name, custom in list(engine.custom_metrics.items()):
            family = Family(name, custom.kind, custom.description)
            for labels, series in list(custom.series.items()):
                if custom.kind == "histogram":
                    bounds = tuple(bound for bound in series.buckets if bound != math.inf)
                    counts = list(itertools.accumulate(series.counts))[: len(bounds) + 1]
                    page.histogram(family, label_text(dict(labels)), bounds, counts, series.value)
                else:
                    page.sample(family, label_text(dict(labels)), series.value)
                yield
