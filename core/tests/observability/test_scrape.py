import asyncio
from types import SimpleNamespace

from despina.builtin.metrics.exporter import Exporter
from despina.builtin.metrics.settings import MetricsSettings
from despina.engine.models.registry import ModelRegistry
from despina.engine.statistics.counters import Statistics
from despina.server.plugins import load_plugins


class ManyModels(ModelRegistry):
    """Each model notes which turn of the loop it was read in."""

    turn = 0

    def __iter__(registry):
        class Model(SimpleNamespace):
            version, load_seconds, stuck_instances = "1", 0.5, 0

            @property
            def metric_labels(self):
                return {"model": self.name, "version": self.version}

            @property
            def pending(self):
                return registry.turn

        config = {"metric_tags": {}, "max_batch_size": 8, "instance_group": []}
        return (Model(name=f"m{number}", config=config, statistics=Statistics()) for number in range(1000))


def test_a_scrape_of_a_thousand_models_lets_other_work_run_throughout():
    async def scrape():
        registry = ManyModels()
        engine = SimpleNamespace(registry=registry, gpus=(), plugins=load_plugins(), custom_metrics={})
        rendering = asyncio.create_task(Exporter(engine, MetricsSettings(allow_cpu_metrics=False)).render())
        while not rendering.done():
            registry.turn += 1
            await asyncio.sleep(0)
        return rendering.result().decode().splitlines()

    turns = [line.split()[1] for line in asyncio.run(scrape()) if line.startswith("nv_inference_pending_request_count")]
    assert len(turns) == 1000
    assert max(map(turns.count, set(turns))) <= 100
