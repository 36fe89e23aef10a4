"""Whatever a model does with its own metrics, the page that all models share stays valid."""

import asyncio
import math

import pytest
from prometheus_client.parser import text_string_to_metric_families

from despina.backend import InvalidArgument, Metrics
from despina.base.gateway import LocalGateway
from despina.builtin.metrics.exporter import Exporter
from despina.builtin.metrics.settings import MetricsSettings
from despina.engine.models.registry import ModelRegistry
from despina.engine.statistics.custom_metrics import InstanceMetrics
from despina.server.plugins import load_plugins


class Gateway(LocalGateway):
    submit = None


class Engine:
    gpus, plugins = (), load_plugins()

    def __init__(self):
        self.registry, self.custom_metrics = ModelRegistry(), {}

    def instance(self):
        gateway = Gateway()
        for kind, handler in InstanceMetrics(self.custom_metrics).handlers().items():
            gateway.handle(kind, handler)
        return Metrics(gateway)

    def scrape(self, name):
        page = asyncio.run(Exporter(self, MetricsSettings(allow_cpu_metrics=False)).render()).decode()
        samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
        return {sample.labels.get("le"): sample.value for sample in samples if sample.name == name}


def test_a_reloaded_model_gets_its_new_buckets_and_keeps_unchanged_ones():
    engine = Engine()
    old = engine.instance().series("histogram", "score", buckets=[1])
    old.observe(0.5)
    same = engine.instance().series("histogram", "score", buckets=[1])
    assert engine.scrape("score_bucket") == {"1": 1, "+Inf": 1}
    new = engine.instance().series("histogram", "score", buckets=[2, 4])
    old.close()
    same.close()
    new.observe(3)
    assert engine.scrape("score_bucket") == {"2": 0, "4": 1, "+Inf": 1}
    assert engine.scrape("score_sum") == {None: 3}


@pytest.mark.parametrize("buckets", [[1], [1, math.inf]])
def test_nan_is_below_no_bound(buckets):
    engine = Engine()
    engine.instance().series("histogram", "score", buckets=buckets).observe(math.nan)
    assert engine.scrape("score_bucket") == {"1": 0, "+Inf": 1}


@pytest.mark.parametrize("suffix", ["_bucket", "_count", "_sum"])
@pytest.mark.parametrize("order", [1, -1])
def test_no_metric_can_repeat_the_lines_of_a_histogram(suffix, order):
    metrics = Engine().instance()
    first, second = [("histogram", "score"), ("gauge", f"score{suffix}")][::order]
    metrics.series(*first)
    with pytest.raises(InvalidArgument, match=f"'score{suffix}'"):
        metrics.series(*second)


def test_a_description_that_is_not_text_does_not_break_the_page():
    engine = Engine()
    engine.instance().series("gauge", "depth", None).set(2)
    assert engine.scrape("depth") == {None: 2}
