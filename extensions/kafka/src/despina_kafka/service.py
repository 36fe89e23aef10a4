"""One server's use of Kafka: it connects when the server serves, connects again after a fault, and drains."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Collection, Iterator

from confluent_kafka import KafkaException

from despina.plugins import hookimpl
from despina.plugins.engine import Engine, Sample
from despina.plugins.errors import Error, InvalidArgument, quote, suggest
from despina.plugins.ports import HttpSettings
from despina.plugins.settings import Options, RepositorySettings
from despina.plugins.tasks import Tasks
from despina_kafka.catalog import Catalog
from despina_kafka.clients import Clients
from despina_kafka.messages import Parser
from despina_kafka.pipeline import Pipeline
from despina_kafka.reader import Reader
from despina_kafka.settings import KafkaSettings
from despina_kafka.writer import Outcomes, Writer

log = logging.getLogger("despina.kafka")

_COMMIT_SECS = 2.0  # What is kept of the exit timeout for the last commit.
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0  # Seconds between a fault and the next connection.


class Session:
    """A consumer and a producer, with all that is between them. A fault ends it, and the next repeats its open work."""

    def __init__(
        self, parser: Parser, catalog: Catalog, settings: KafkaSettings, clients: Clients, outcomes: Outcomes
    ) -> None:
        self._clients = clients
        self._loop = asyncio.get_running_loop()
        self._producer = clients.producer()
        consumer, wake = clients.consumer(), threading.Event()
        writer = Writer(self._producer, settings, clients, outcomes, self._broken)
        self._pipeline = Pipeline(parser, catalog, writer, settings, clients, outcomes, wake.set)
        self.reader = Reader(consumer, self._producer, self._pipeline, writer, settings, clients, wake)
        self.fault = ""
        self.ended = asyncio.Event()
        # A daemon, since librdkafka may wait long for a broker that is down before it closes.
        threading.Thread(target=self._read, name="kafka", daemon=True).start()

    def stop(self, deadline: float) -> None:
        self._pipeline.stop()
        self.reader.stop(deadline)

    def abort(self) -> None:
        self.reader.stop(0)
        self._pipeline.close()

    def _broken(self, fault: str) -> None:
        self.fault = self.fault or fault
        self.stop(0)

    def _read(self) -> None:
        try:
            self.reader.run()
        except Exception as error:
            if not isinstance(error, KafkaException) and not self._loop.is_closed():
                log.exception("the Kafka consumer failed")
            self.fault = self.fault or self._clients.describe(error)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._end)

    def _end(self) -> None:
        self._pipeline.close()
        self.ended.set()
        threading.Thread(target=self._close_producer, name="kafka", daemon=True).start()

    def _close_producer(self) -> None:
        # What it still holds has not been committed. Sent late, it would fall among the answers of the next owner.
        with contextlib.suppress(KafkaException):
            self._producer.purge()
            self._producer.close()


class KafkaService:
    """The hooks of one server."""

    def __init__(self, engine: Engine, options: Options) -> None:
        self._engine = engine
        self._settings = settings = options[KafkaSettings]
        self._models_are_fixed = options[RepositorySettings].model_control_mode == "none"
        self._clients = Clients(settings)
        self._parser = Parser(
            engine,
            model=settings.kafka_model,
            format=settings.kafka_format,
            server=options.get("id", "despina"),
            max_size=options[HttpSettings].http_max_input_size,
        )
        self._outcomes = Outcomes()
        self._session: Session | None = None
        self._tasks = Tasks()
        self._catalog = Catalog(engine, self._tasks, settings.kafka_model)

    @hookimpl
    def despina_started(self, names: Collection[str]) -> None:
        if not (name := self._settings.kafka_model):
            return
        if self._models_are_fixed and name not in names:
            raise InvalidArgument(f"--kafka-model is {quote(name)}, which no repository has{suggest(name, names)}")
        if any(model.name == name and model.decoupled for model in self._engine.registry):
            raise InvalidArgument(f"--kafka-model is {quote(name)}, which streams its answers; a message gets one")

    @hookimpl
    def despina_serving(self) -> None:
        self._tasks.spawn(self._reconnect_after_faults(self._connect()))
        inputs, output = ", ".join(self._settings.kafka_topic_input), self._settings.kafka_topic_output
        log.info("Kafka: reading '%s' as group '%s', and answering on '%s'", inputs, self._clients.group, output)

    def _connect(self) -> Session:
        self._session = Session(self._parser, self._catalog, self._settings, self._clients, self._outcomes)
        return self._session

    async def _reconnect_after_faults(self, session: Session) -> None:
        pause = _FIRST_PAUSE
        while True:
            began = time.monotonic()
            await session.ended.wait()
            if time.monotonic() - began > 10 * _LONGEST_PAUSE:
                pause = _FIRST_PAUSE
            log.error("Kafka: %s. Starting again from the committed offsets in %g s", session.fault, pause)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            try:
                session = self._connect()
            except Error as error:
                session.fault = error.message  # Such as a certificate that is being replaced.

    @hookimpl
    async def despina_drain(self, deadline: float) -> None:
        self._tasks.cancel()
        if self._session is None:
            return
        left = deadline - time.monotonic()
        self._session.stop(deadline - min(_COMMIT_SECS, left / 2))
        try:
            async with asyncio.timeout(left):
                await self._session.ended.wait()
        except TimeoutError:
            log.warning("Kafka: stopping before the last offsets are committed, so some messages will run again")

    @hookimpl
    def despina_close(self) -> None:
        self._tasks.cancel()
        if self._session is not None:
            self._session.abort()

    @hookimpl
    def despina_metrics(self) -> Iterator[Sample]:
        outcomes = self._outcomes
        yield Sample("despina_kafka_answers_total", "counter", "Answers that the broker took", outcomes.answered)
        yield Sample("despina_kafka_retries_total", "counter", "Attempts that are to be repeated", outcomes.retries)
        for code in dict.fromkeys(("INVALID_ARG", "NOT_FOUND", "INTERNAL", *outcomes.dead_letters)):
            count, labels = outcomes.dead_letters[code], {"code": code}
            yield Sample("despina_kafka_dead_letters_total", "counter", "Dead letters that it took", count, labels)
        for partition in () if self._session is None else self._session.reader.partitions.values():
            labels = {"topic": partition.topic, "partition": str(partition.index)}
            yield Sample("despina_kafka_paused", "gauge", "1 if nothing is fetched", int(partition.paused), labels)
            if partition.position >= 0:
                lag = max(partition.end - partition.position, 0)
                yield Sample("despina_kafka_lag", "gauge", "Messages that have no acknowledged answer yet", lag, labels)
