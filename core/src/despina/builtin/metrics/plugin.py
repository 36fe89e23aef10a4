"""The hooks of metrics."""

from despina.builtin.metrics.exporter import Exporter
from despina.builtin.metrics.settings import MetricsSettings
from despina.plugins import hookimpl
from despina.plugins.engine import Engine
from despina.plugins.metrics import MetricsPage
from despina.plugins.ports import AccessSettings, HttpSettings, PortContext, PortServer, PortSpec
from despina.plugins.settings import Options


@hookimpl
def despina_settings() -> list[type]:
    return [MetricsSettings]


@hookimpl
def despina_config_fields() -> list[str]:
    return ["model_metrics"]


@hookimpl
def despina_configure(engine: Engine, options: Options) -> Exporter:
    exporter = Exporter(engine, options[MetricsSettings])
    engine.handle(MetricsPage, lambda call: exporter.render())
    return exporter


@hookimpl
def despina_ports(options: Options) -> list[PortSpec]:
    def serve(context: PortContext) -> PortServer:
        from despina.builtin.metrics.port import MetricsPort

        return MetricsPort(context, options[AccessSettings])

    settings = options[MetricsSettings]
    if not settings.allow_metrics:
        return []
    spec = PortSpec(
        "metrics",
        settings.metrics_port,
        serve,
        address=settings.metrics_address or options[HttpSettings].http_address,
        title="Metrics Service",
        url="http://{address}/metrics",
        has_probes=True,
    )
    return [spec]
