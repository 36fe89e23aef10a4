"""librdkafka's own Kafka broker, on loopback in this process. The tests use it too.

It keeps the last 5 MB of each partition. confluent-kafka does not expose its controls, so ctypes calls them.
"""

import ctypes
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import confluent_kafka
from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, Consumer, KafkaException, Message, Producer, TopicPartition

PARTITION_BYTES = 5 << 20

_PRODUCE = 0  # The request's key in Kafka's protocol.
_BROKER = 1
_TIMEOUT = 60


class Broker:
    """A context manager. `address` is the `host:port` for clients."""

    def __enter__(self) -> Self:
        package = Path(confluent_kafka.__file__).parent
        (path,) = [*package.parent.glob("confluent_kafka.libs/librdkafka*"), *package.glob(".dylibs/librdkafka*")]
        self._library = library = ctypes.CDLL(str(path))
        for name in ("conf_new", "new", "mock_cluster_new"):
            getattr(library, f"rd_kafka_{name}").restype = ctypes.c_void_p
        library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
        config = ctypes.c_void_p(library.rd_kafka_conf_new())
        library.rd_kafka_conf_set(config, b"log_level", b"0", None, 0)
        self._handle = ctypes.c_void_p(library.rd_kafka_new(0, config, None, 0))
        self._cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(self._handle, 1))
        self.address: str = self._control("cluster_bootstraps").decode()
        self._control("group_initial_rebalance_delay_ms", 0)
        self._control("set_group_consumer_heartbeat_interval_ms", 100)
        self._partitions: dict[str, int] = {}
        self._config = {"bootstrap.servers": self.address, "log_level": 0, "reconnect.backoff.max.ms": 200}
        self._producer = Producer({**self._config, "enable.idempotence": True, "partitioner": "murmur2_random"})
        self._observer = self._consumer("observer")
        return self

    def __exit__(self, *exception: object) -> None:
        self._observer.close()
        self._producer.purge()
        self._producer.close()
        self._control("cluster_destroy")
        self._library.rd_kafka_destroy(self._handle)

    def _control(self, name: str, *arguments: Any) -> Any:
        return getattr(self._library, f"rd_kafka_mock_{name}")(self._cluster, *arguments)

    def _consumer(self, group: str) -> Consumer:
        return Consumer({**self._config, "group.id": group, "enable.auto.commit": False, "fetch.wait.max.ms": 10})

    def create(self, topic: str, partitions: int = 1) -> None:
        self._control("topic_create", topic.encode(), partitions, 1)
        self._partitions[topic] = partitions

    def set_up(self, up: bool) -> None:
        """While it is down, it has no connections and accepts none."""
        self._control("broker_set_up" if up else "broker_set_down", _BROKER)

    def fail_writes(self, code: int, count: int) -> None:
        """Answer the next `count` produce requests with this error, in place of any earlier ones."""
        self._control("clear_request_errors", _PRODUCE)
        self._control(
            "push_request_errors_array", _PRODUCE, ctypes.c_size_t(count), (ctypes.c_int * count)(*[code] * count)
        )

    def send(self, topic: str, messages: Iterable[dict[str, Any]]) -> None:
        """Each is the arguments of `Producer.produce`. Returns when the broker has them all."""
        for count, message in enumerate(messages, 1):
            self._producer.produce(topic, **message)
            if count % 50_000 == 0:
                self._producer.flush(_TIMEOUT)
        if self._producer.flush(_TIMEOUT):
            raise TimeoutError(f"the broker did not take the messages for '{topic}'")

    def send_header(self, topic: str, name: bytes) -> None:
        """Put a message on partition 0 with this name of a header. confluent-kafka would send only UTF-8."""
        self._library.rd_kafka_brokers_add(self._handle, self.address.encode())
        one = ctypes.c_size_t(1)
        # Each field follows its `rd_kafka_vtype_t`: topic, partition, value, the flag to copy that, header, end.
        self._library.rd_kafka_producev(
            self._handle, 1, topic.encode(), 3, 0, 4, b"1", one, 7, 2, 9, name, b"1", one, 0
        )
        self._library.rd_kafka_flush(self._handle, _TIMEOUT * 1000)

    def _places(self, topic: str, offset: int = OFFSET_END) -> list[TopicPartition]:
        return [TopicPartition(topic, index, offset) for index in range(self._partitions[topic])]

    def ends(self, topic: str) -> list[int]:
        """How many messages each partition has ever had."""
        deadline = time.monotonic() + _TIMEOUT
        while True:
            try:
                return [place.offset for place in self._observer.offsets_for_times(self._places(topic), _TIMEOUT)]
            except KafkaException:
                # After an outage, the client does not know the partitions' leader at once.
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def committed(self, group: str, topic: str) -> list[int]:
        with self._consumer(group) as consumer:
            return [max(place.offset, 0) for place in consumer.committed(self._places(topic), _TIMEOUT)]

    def read(self, topic: str, starts: Sequence[int] = ()) -> list[Message]:
        """What the topic holds now, or from an offset of each partition on. Each partition's messages are in order."""
        places, ends = self._places(topic, OFFSET_BEGINNING), self.ends(topic)
        for place, start in zip(places, starts, strict=False):
            place.offset = start
        messages: list[Message] = []
        count, deadline = sum(ends) - sum(starts), time.monotonic() + _TIMEOUT
        with self._consumer("observer") as consumer:
            consumer.assign(places)
            while len(messages) < count:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"'{topic}' gave {len(messages)} of its {count} messages")
                messages += [each for each in consumer.consume(10_000, 0.02) if each.error() is None]
        return messages
