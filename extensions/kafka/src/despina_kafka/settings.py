"""The flags."""

import re
from dataclasses import dataclass
from typing import Any

from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.settings import setting

_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")


def _setting(default: Any, help: str, **rules: Any) -> Any:
    return setting(default, help, needs=(lambda settings: settings.enabled, "--kafka-servers"), **rules)


@dataclass(frozen=True)
class KafkaSettings:
    """Kafka"""

    kafka_servers: str = setting("", "brokers to read requests from and write answers to", value="HOST:PORT,...")
    kafka_config: str = setting("", "a file of librdkafka properties, such as for TLS and SASL", value="FILE")
    kafka_topic_input: tuple[str, ...] = _setting(("mlserver-input",), "a topic of requests", value="TOPIC")
    kafka_topic_output: str = _setting("mlserver-output", "the topic of answers", value="TOPIC")
    kafka_topic_dead_letter: str = _setting(
        "", "the topic of messages that cannot succeed; by default OUTPUT-dead-letters", value="TOPIC"
    )
    kafka_group: str = _setting("", "the consumer group that replicas share; by default despina-OUTPUT", value="NAME")
    kafka_model: str = _setting("", "the model of a message whose headers name none", value="NAME")
    kafka_format: str = _setting("plain", "the form of a message with no mlserver-model", choices=("plain", "v2"))
    kafka_max_inflight: int = _setting(128, "the most messages that one model holds at once", least=1, most=16384)
    kafka_timeout_secs: float = _setting(300.0, "cancel messages whose model answers none for this long; 0 is never")

    def __post_init__(self) -> None:
        if not self.kafka_topic_input:
            raise InvalidArgument("--kafka-topic-input needs a topic")
        written = [self.kafka_topic_output, self.dead_letter_topic]
        for topic in (*self.kafka_topic_input, *written):
            if not _TOPIC.fullmatch(topic):
                raise InvalidArgument(f"{quote(topic)} is no Kafka topic: use up to 249 letters, digits, '.', '_', '-'")
        if len({*written, *self.kafka_topic_input}) < len(written) + len(self.kafka_topic_input):
            raise InvalidArgument("the Kafka topics for input, output and dead letters must all differ")

    @property
    def enabled(self) -> bool:
        return bool(self.kafka_servers or self.kafka_config)

    @property
    def dead_letter_topic(self) -> str:
        return self.kafka_topic_dead_letter or f"{self.kafka_topic_output}-dead-letters"
