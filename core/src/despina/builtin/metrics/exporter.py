"""Gathers every series into a page when Prometheus asks, in slices so that inference goes on meanwhile."""

import asyncio
import itertools
import math
from collections.abc import Callable, Iterator
from time import monotonic

from despina.builtin.metrics.machine import Machine, Reading
from despina.builtin.metrics.memory import ModelMemory
from despina.builtin.metrics.models import prepare, time_first_responses, write_model
from despina.builtin.metrics.settings import MetricsSettings, read_config
from despina.plugins import hookimpl
from despina.plugins.engine import Engine, Load, LoadObserver, ModelVersion, Sample
from despina.plugins.gateway import Request
from despina.plugins.metrics import Family, Page, label_text

_SLICE = 0.0005  # Seconds of work between turns of the loop.


class Exporter:
    """Has each version of one engine record its series, and writes the page that `MetricsPage` asks for."""

    def __init__(self, engine: Engine, settings: MetricsSettings) -> None:
        self._engine = engine
        self._options = read_config(settings.metrics_config)
        self._machine = Machine(settings.allow_cpu_metrics)
        self._memory = ModelMemory() if settings.allow_cpu_metrics else None
        self._interval = settings.metrics_interval_ms / 1000
        self._readings: list[Reading] = []
        self._read_at = -math.inf
        self._turn = asyncio.Lock()

    @hookimpl
    def despina_model_loaded(self, model: ModelVersion) -> None:
        # Even with no metrics port, since a plugin may ask for the page.
        prepare(model, self._options)

    @hookimpl
    def despina_load(self, load: Load) -> LoadObserver | None:
        return None if self._memory is None else self._memory.observe(load)

    @hookimpl(tryfirst=True)
    def despina_intercept(
        self, model: ModelVersion, next: Callable[[Request], None]
    ) -> Callable[[Request], None] | None:
        return time_first_responses(model, next) if self._options.histogram_latencies else None

    async def render(self) -> bytes:
        # Scrapes take turns, so that many at once slow inference no more than one does.
        async with self._turn:
            if monotonic() - self._read_at >= self._interval:
                self._readings = await asyncio.to_thread(self._machine.read)
                self._read_at = monotonic()
            if self._memory is not None:
                await self._memory.measure(list(self._engine.registry), self._interval)
            samples = await self._engine.plugins.gather_items("despina_metrics", max_age=self._interval)
            page = Page()
            due = monotonic() + _SLICE
            for _ in self._write(page, samples):
                if monotonic() > due:
                    await asyncio.sleep(0)
                    due = monotonic() + _SLICE
            return page.text()

    def _write(self, page: Page, samples: list[Sample]) -> Iterator[None]:
        """Yields wherever it may be interrupted."""
        engine = self._engine
        for model in list(engine.registry):
            write_model(page, model, self._options)
            if self._memory is not None:
                self._memory.write(page, model)
            yield
        for sample in samples:
            page.sample(Family(sample.name, sample.kind, sample.help), label_text(sample.labels), sample.value)
            yield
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
