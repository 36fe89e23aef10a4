"""The consumer's thread: it fetches messages in batches, pauses partitions, and stores the offsets to commit."""

import asyncio
import contextlib
import logging
import threading
import time
from collections import deque

from confluent_kafka import OFFSET_END, Consumer, KafkaException, Message, Producer, TopicPartition

from despina_kafka.clients import Clients
from despina_kafka.partition import OVERHEAD, Fetched, Partition
from despina_kafka.pipeline import Pipeline
from despina_kafka.settings import KafkaSettings
from despina_kafka.writer import Writer

log = logging.getLogger("despina.kafka")

_BATCH = 512
_WINDOW = 4 << 20  # The weight of unanswered messages at which fetching waits.
_MOST_HELD = 256 << 20  # The same, with those of paused partitions, which must not hold up the others.
_POLL_SECS = 0.1
_STORE_SECS = 0.2
_PAUSE_AFTER_SECS = 0.5  # A pause throws away what librdkafka has fetched ahead, so a short wait goes without one.
_ASK_END_SECS = 5.0
_REQUEST_SECS = 2.0
_HANDOVER_SECS = 10.0  # For the messages under way, when another replica takes their partition.


class Reader:
    """Owns the consumer. Its callbacks run inside its calls, and so on this thread."""

    def __init__(
        self,
        consumer: Consumer,
        producer: Producer,
        pipeline: Pipeline,
        writer: Writer,
        settings: KafkaSettings,
        clients: Clients,
        wake: threading.Event,
    ) -> None:
        """Make it on the loop. `wake` is set when there may be room for more messages."""
        self._consumer, self._producer = consumer, producer
        self._pipeline, self._writer = pipeline, writer
        self._settings = settings
        self._clients = clients
        self._wake = wake
        self._loop = asyncio.get_running_loop()
        self.partitions: dict[tuple[str, int], Partition] = {}
        """Those that are assigned. It is replaced and never changed, so any thread may read it."""
        self._stored: dict[Partition, int] = {}
        self._revoked: set[tuple[str, int]] = set()
        """During the present fetch."""
        self._window = max(_WINDOW, 4 * OVERHEAD * settings.kafka_max_inflight)
        self._behind: set[Partition] = set()
        """Those that are paused because they hold more than their share of the window."""
        self._full_since = self._stored_at = self._asked_at = 0.0
        self._deadline: float | None = None

    def stop(self, deadline: float) -> None:
        """From any thread. The messages under way have until this time of `time.monotonic()`."""
        self._deadline = deadline if self._deadline is None else min(deadline, self._deadline)
        self._wake.set()

    def run(self) -> None:
        """Returns once it has been stopped, has committed, and has left the group."""
        try:
            if self._wait_for_topics():
                topics = list(self._settings.kafka_topic_input)
                self._consumer.subscribe(topics, self._assigned, self._revoke, self._lost)
            while self._deadline is None:
                self._wake.clear()
                self._step(time.monotonic())
            self._give_up(list(self.partitions), self._deadline - time.monotonic())
        finally:
            self.stop(0)
            self._consumer.close()

    def _wait_for_topics(self) -> bool:
        """Take no message before its answer and its dead letter have somewhere to go. Returns False if stopped."""
        output = self._settings.kafka_topic_output
        missing = [output, self._settings.dead_letter_topic]
        while missing and self._deadline is None:
            name, trouble = missing[0], None
            try:
                topic = self._producer.list_topics(name, _REQUEST_SECS).topics[name]
                trouble = topic.error or (None if topic.partitions else "it has no partitions")
            except KafkaException as error:
                trouble = error
            if trouble is not None:
                self._clients.warn("topic", "Kafka: waiting for topic '%s': %s", name, self._clients.describe(trouble))
                time.sleep(5 * _POLL_SECS)
            elif missing.pop(0) == output:
                self._writer.output_partitions = len(topic.partitions)
        return not missing

    def _step(self, now: float) -> None:
        if now - self._stored_at > _STORE_SECS:
            self._stored_at = now
            self._store(list(self.partitions.values()))
            self._note_ends(now)
        assigned = set(self.partitions.values())
        share = self._window // max(len(assigned), 1)
        self._behind = {each for each in self._behind & assigned if each.held > share // 2}
        paused = self._behind | {each for each in assigned if 0 < each.stalled_since < now - _PAUSE_AFTER_SECS}
        has_memory = sum(each.held for each in assigned) < _MOST_HELD
        if has_memory and sum(each.held for each in assigned - paused) < self._window:
            self._full_since = 0.0
        elif 0 < self._full_since < now - _PAUSE_AFTER_SECS:
            # The consumer must go on polling, or the group would think it dead.
            self._behind |= {each for each in assigned - paused if each.held >= share}
            paused = paused | self._behind if has_memory else assigned
        else:
            self._full_since = self._full_since or now
            self._wake.wait(_POLL_SECS)
            return
        self._pause_only(paused)
        self._fetch()

    def _pause_only(self, wanted: set[Partition]) -> None:
        for paused, change in ((True, self._consumer.pause), (False, self._consumer.resume)):
            changed = [each for each in self.partitions.values() if (each in wanted) == paused != each.paused]
            if changed:
                change([TopicPartition(each.topic, each.index) for each in changed])
            for partition in changed:
                partition.paused = paused

    def _fetch(self) -> None:
        # `consume` alone would wait for a whole batch, and `poll` alone would take the GIL for each message.
        self._revoked.clear()
        if (first := self._consumer.poll(_POLL_SECS)) is None:
            return
        messages: list[Message] = [first, *self._consumer.consume(_BATCH - 1, 0)]
        groups: dict[tuple[str | None, int | None], deque[tuple[Message, int]]] = {}
        for message in messages:
            if (error := message.error()) is not None:
                if error.fatal():
                    raise KafkaException(error)
                self._clients.report(error)
                continue
            place = message.topic(), message.partition()
            if (group := groups.get(place)) is None:
                group = groups[place] = deque()
            group.append((message, OVERHEAD + len(message) + len(message.key() or b"")))
        fetched, now = {}, time.monotonic()
        for place, partition in self.partitions.items():
            if place in groups and place not in self._revoked:
                fetched[partition] = Fetched(groups[place], now)
                partition.taken += sum(weight for _, weight in groups[place])
        self._loop.call_soon_threadsafe(self._pipeline.add, fetched)

    def _store(self, partitions: list[Partition]) -> None:
        """librdkafka commits stored offsets on a timer, at a revocation and when it closes."""
        moved = {each: each.position for each in partitions if each.position != self._stored.get(each, -1)}
        if not moved:
            return
        offsets = [TopicPartition(each.topic, each.index, offset) for each, offset in moved.items()]
        with contextlib.suppress(KafkaException):  # They have been lost, and `_lost` is about to hear of it.
            self._consumer.store_offsets(offsets=offsets)
            self._stored |= moved

    def _note_ends(self, now: float) -> None:
        """Each fetch says where its partition ends. The end of a paused one has to be asked for."""
        for partition in self.partitions.values():
            if not partition.paused:
                place = TopicPartition(partition.topic, partition.index)
                _, partition.end = self._consumer.get_watermark_offsets(place, cached=True)
        paused = [each for each in self.partitions.values() if each.paused and each.held]
        if paused and now - self._asked_at > _ASK_END_SECS:
            self._asked_at = now
            questions = [TopicPartition(each.topic, each.index, OFFSET_END) for each in paused]
            with contextlib.suppress(KafkaException):
                for answer in self._consumer.offsets_for_times(questions, _REQUEST_SECS):
                    if answer.error is None:
                        self.partitions[answer.topic, answer.partition].end = answer.offset

    # Rebalances.

    def _assigned(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        consumer.incremental_assign(places)
        if not places:
            return
        # Paused until the next step. So any of their messages that this fetch holds are from an earlier assignment.
        consumer.pause(places)
        added = {(each.topic, each.partition): Partition(each.topic, each.partition) for each in places}
        for partition in added.values():
            partition.paused = True
        self.partitions = self.partitions | added
        log.info("Kafka group '%s' has assigned %s", self._clients.group, _names(places))

    def _revoke(self, consumer: Consumer, places: list[TopicPartition], timeout: float = _HANDOVER_SECS) -> None:
        if self._deadline is None and places:
            log.info("Kafka group '%s' has taken back %s", self._clients.group, _names(places))
        self._give_up([(each.topic, each.partition) for each in places], timeout if self._deadline is None else 0)

    def _lost(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        """Another replica may have them already, so nothing is waited for."""
        self._revoke(consumer, places, 0)

    def _give_up(self, places: list[tuple[str, int]], timeout: float) -> None:
        leaving = [self.partitions[place] for place in places if place in self.partitions]
        if not leaving:
            return
        self._revoked.update(places)
        released, timeout = threading.Event(), max(timeout, 0)
        # After a forced stop the loop may be gone. What has been acknowledged is stored all the same.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._pipeline.release, leaving, timeout, released.set)
            released.wait(timeout + _REQUEST_SECS)
        self._store(leaving)
        self.partitions = {place: each for place, each in self.partitions.items() if each not in leaving}
        self._stored = {each: offset for each, offset in self._stored.items() if each not in leaving}


def _names(places: list[TopicPartition]) -> str:
    return ", ".join(f"{each.topic}/{each.partition}" for each in places)
