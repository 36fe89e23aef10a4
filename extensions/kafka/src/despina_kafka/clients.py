"""Makes librdkafka's two clients from the flags and the properties file, and keeps its secrets out of the log."""

import logging
import math
import re
import time
from pathlib import Path
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

from despina.plugins.errors import InvalidArgument
from despina_kafka.settings import KafkaSettings

log = logging.getLogger("despina.kafka")

_CONSUMER_DEFAULTS = {
    "auto.offset.reset": "earliest",
    "auto.commit.interval.ms": "1000",
    "queued.max.messages.kbytes": "16384",
    # By default librdkafka fetches nothing for a second once its queue is full, and the models would run dry.
    "fetch.queue.backoff.ms": "10",
}
_PRODUCER_DEFAULTS = {
    "partitioner": "murmur2_random",  # That of Java's client and of MLServer, so that a key keeps its partition.
    "queue.buffering.max.kbytes": "65536",
}

# The promises of delivery and order rest on these.
_CONSUMER_FIXED = {
    "enable.auto.commit": "true",
    "enable.auto.offset.store": "false",
    "enable.partition.eof": "false",
    "partition.assignment.strategy": "cooperative-sticky",
}
_PRODUCER_FIXED = {"enable.idempotence": "true", "acks": "all", "message.timeout.ms": "0"}
_RESERVED = {
    *_CONSUMER_FIXED,
    *_PRODUCER_FIXED,
    *("auto.commit.enable", "request.required.acks", "delivery.timeout.ms"),  # Other names of those.
    *("transactional.id", "delivery.report.only.error"),
}

_PROPERTY = re.compile(r"([a-z][a-z0-9._]*)\s*=\s*(.*)")
_SECRET = re.compile(r"password|passphrase|secret|jaas|key\.pem|oauthbearer\.(config|extensions)")
_QUIET_SECS = 10


class Clients:
    """Reads the properties once, and makes a consumer and a producer for each connection."""

    def __init__(self, settings: KafkaSettings) -> None:
        properties = read_properties(Path(settings.kafka_config)) if settings.kafka_config else {}
        if settings.kafka_servers:
            properties["bootstrap.servers"] = settings.kafka_servers
        if not properties.get("bootstrap.servers"):
            raise InvalidArgument(f"{settings.kafka_config} has no bootstrap.servers; add it, or give --kafka-servers")
        in_file = properties.pop("group.id", "")
        # Servers that write to different topics must each get every message.
        self.group = settings.kafka_group or in_file or f"despina-{settings.kafka_topic_output}"
        self._properties = {"client.id": "despina", **properties}
        secrets = [value for name, value in properties.items() if value and _SECRET.search(name)]
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._logged_at: dict[object, float] = {}

    def consumer(self) -> Consumer:
        config = {**_CONSUMER_DEFAULTS, **self._properties, **_CONSUMER_FIXED, "group.id": self.group}
        if config.get("group.protocol") == "consumer":
            del config["partition.assignment.strategy"]  # There the broker assigns, and always cooperatively.
        consumer: Consumer = self._make(Consumer, {**config, "on_commit": self._committed})
        return consumer

    def producer(self) -> Producer:
        producer: Producer = self._make(Producer, {**_PRODUCER_DEFAULTS, **self._properties, **_PRODUCER_FIXED})
        return producer

    def _make(self, kind: Any, config: dict[str, Any]) -> Any:
        try:
            return kind({**config, "error_cb": self.report, "logger": self})
        except (KafkaException, TypeError, ValueError) as error:
            raise InvalidArgument(f"the Kafka properties cannot be used: {self.describe(error)}") from None

    def describe(self, error: object) -> str:
        """An error's text, without the secrets that librdkafka may have quoted."""
        if isinstance(error, KafkaException) and error.args:
            error = error.args[0]
        text = error.str() if isinstance(error, KafkaError) else str(error)
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return text

    def warn(self, kind: object, message: str, *arguments: object) -> None:
        """Log a warning, unless one of its kind has just been logged. An outage or a bad producer repeats them."""
        now = time.monotonic()
        if now - self._logged_at.get(kind, -math.inf) >= _QUIET_SECS:
            self._logged_at[kind] = now
            log.warning(message, *arguments)

    def report(self, error: KafkaError) -> None:
        self.warn(error.code(), "Kafka: %s", self.describe(error))

    def log(self, level: int, template: str, facility: str, client: str, text: str) -> None:
        """Takes librdkafka's own lines, in place of a `logging.Logger`."""
        # One file serves both clients, and each warns of the other's properties. A FAIL also comes to `report`.
        if facility == "FAIL" or (facility == "CONFWARN" and "will be ignored by this" in text):
            return
        if level >= logging.WARNING:
            self.warn(facility, "Kafka: %s", self.describe(text))
        else:
            log.debug("Kafka: %s", self.describe(text))

    def _committed(self, error: KafkaError | None, partitions: list[TopicPartition]) -> None:
        if error is not None and error.code() != KafkaError._NO_OFFSET:
            self.warn("commit", "Kafka: offsets were not committed, so messages may repeat: %s", self.describe(error))


def read_properties(path: Path) -> dict[str, str]:
    """Lines of `name=value`. No error quotes a line, which may be part of a secret."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InvalidArgument(f"--kafka-config: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidArgument(f"--kafka-config: {path} is not UTF-8 text") from None
    properties = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith(("#", "!")):
            continue
        if (found := _PROPERTY.fullmatch(line)) is None:
            raise InvalidArgument(f"{path}:{number}: expected a librdkafka property, as name=value on one line")
        name, value = found.groups()
        if name in _RESERVED and value != (_CONSUMER_FIXED | _PRODUCER_FIXED).get(name):
            raise InvalidArgument(f"{path}:{number}: remove '{name}', since Despina must set it to lose no message")
        properties[name] = value
    return properties
