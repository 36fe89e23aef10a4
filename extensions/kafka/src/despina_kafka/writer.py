"""Sends answers and dead letters, and learns which of them the broker has acknowledged. It runs on the loop."""

import collections
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from despina.plugins.errors import Error, InvalidArgument
from despina_kafka.clients import Clients
from despina_kafka.messages import Headers
from despina_kafka.partition import Job, Partition
from despina_kafka.settings import KafkaSettings

_LONGEST_CAUSE = 2000
_OWN_HEADERS = ("despina-error", "despina-error-code", "despina-origin")
# The broker will never take this record, though it takes others.
_REJECTED = (
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_MSG_SIZE,
)


@dataclass
class Outcomes:
    """Counts that outlast a connection."""

    answered: int = 0
    dead_letters: collections.Counter[str] = field(default_factory=collections.Counter)
    """By the error's code."""
    retries: int = 0


class Writer:
    """Owns the producer's side. librdkafka retries an outage for ever and in order, so little ever fails here."""

    def __init__(
        self,
        producer: Producer,
        settings: KafkaSettings,
        clients: Clients,
        outcomes: Outcomes,
        broken: Callable[[str], None],
    ) -> None:
        """`broken` is told of a failure after which only a new connection can go on."""
        self._producer = producer
        self._output, self._dead_letters = settings.kafka_topic_output, settings.dead_letter_topic
        self._clients = clients
        self._outcomes = outcomes
        self._broken = broken
        self._resend: list[Job] = []
        """Those that the broker has rejected, each with a new record."""
        self.output_partitions = 1
        self.full = False
        """Whether the producer's buffer has refused a record since the last `poll`."""

    @property
    def waiting(self) -> bool:
        return len(self._producer) > 0 or bool(self._resend)

    def flush(self, partition: Partition) -> None:
        """Send the records that are ready, up to the first message that has none."""
        running = partition.running
        while running and running[0].record is not None and self._send(running[0]):
            partition.sent.append(running.popleft())

    def poll(self) -> None:
        """Take the broker's acknowledgements, with the producer's errors and log lines."""
        self.full = False
        try:
            self._producer.poll(0)
        except KafkaException as error:
            self._broken(self._clients.describe(error))
        self._resend = [job for job in self._resend if not (job.partition.closed or self._send(job))]

    def _send(self, job: Job) -> bool:
        assert job.record is not None
        key, value, headers = job.record
        if job.cause:
            topic, place = self._dead_letters, -1
        elif job.message.key() is None:
            # No key says where its answer belongs, and scattering the answers would lose their order.
            topic, place = self._output, job.partition.index % self.output_partitions
        else:
            topic, place = self._output, -1
        try:
            self._producer.produce(topic, value, key, place, partial(self._delivered, job), headers=headers)
        except BufferError:
            if len(self._producer):
                self.full = True
                return False
            return self._rejected(job, "it is larger than queue.buffering.max.kbytes") and self._send(job)
        except KafkaException as exception:
            return self._failed(job, exception.args[0]) and self._send(job)
        return True

    def _delivered(self, job: Job, error: KafkaError | None, _: Message) -> None:
        if error is None:
            job.acknowledged = True
            if job.cause:
                self._outcomes.dead_letters[job.code] += 1
            else:
                self._outcomes.answered += 1
        elif not job.partition.closed and self._failed(job, error):
            self._resend.append(job)

    def _failed(self, job: Job, error: KafkaError) -> bool:
        """Returns whether the job has a new record to send."""
        if error.code() in _REJECTED:
            return self._rejected(job, self._clients.describe(error))
        topic = self._dead_letters if job.cause else self._output
        self._broken(f"cannot write to '{topic}': {self._clients.describe(error)}")
        return False

    def _rejected(self, job: Job, reason: str) -> bool:
        """An answer becomes a dead letter, and a dead letter loses the message's contents."""
        assert job.record is not None
        if not job.cause:
            self.bury(job, InvalidArgument(f"its answer cannot be written to '{self._output}': {reason}"))
            return True
        key, value, _ = job.record
        if value is None and key == job.origin.encode():
            self._broken(f"cannot write to '{self._dead_letters}': {reason}")
            return False
        job.cause += f" (the message itself is left out: {reason})"
        job.record = job.origin.encode(), None, _explanation(job)
        return True

    def bury(self, job: Job, error: Error) -> None:
        """Give a job its dead letter: the message as it came, with the cause."""
        job.cause, job.code = error.message[:_LONGEST_CAUSE] or error.code.name, error.code.name
        self._clients.warn("dead", "Kafka message %s goes to '%s': %s", job.origin, self._dead_letters, job.cause)
        kept: Headers = [(name, value) for name, value in job.headers if name not in _OWN_HEADERS]
        job.record = job.message.key(), job.message.value(), kept + _explanation(job)


def _explanation(job: Job) -> Headers:
    values = job.cause.encode(errors="backslashreplace"), job.code, job.origin
    return list(zip(_OWN_HEADERS, values, strict=True))
