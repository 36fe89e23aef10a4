"""Feeds models from Kafka topics."""

from typing import TYPE_CHECKING

from despina.plugins import hookimpl
from despina_kafka.settings import KafkaSettings

if TYPE_CHECKING:
    from despina.plugins.engine import Engine
    from despina.plugins.settings import Options


@hookimpl
def despina_settings() -> list[type]:
    return [KafkaSettings]


@hookimpl
def despina_configure(engine: "Engine", options: "Options") -> object:
    if not options[KafkaSettings].enabled:
        return None
    from despina_kafka.service import KafkaService

    return KafkaService(engine, options)
