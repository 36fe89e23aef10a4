"""Takes messages through the engine to the writer, by callbacks on the server's loop.

A failure decides a message's fate by its code:

- Unavailable, or a model that is not loaded yet: the partition stalls, and the message is tried again for ever.
- Internal, as when a worker dies or hangs: the message may be the cause or a bystander. It is tried again with no other
  message in its model, and becomes a dead letter after `ATTEMPTS` failures.
- Any other: it becomes a dead letter at once.
"""

import asyncio
import bisect
import contextlib
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from functools import partial
from operator import attrgetter

from despina.plugins.errors import Code, Error, InvalidArgument, explained
from despina.plugins.gateway import Request, Response
from despina.plugins.json_values import TOO_DEEP
from despina.plugins.tasks import Signal, Tasks, offload
from despina_kafka.catalog import Catalog
from despina_kafka.clients import Clients
from despina_kafka.inflight import Inflight
from despina_kafka.messages import Parser, Record
from despina_kafka.partition import Fetched, Job, Partition
from despina_kafka.settings import KafkaSettings
from despina_kafka.watchdog import Watchdog
from despina_kafka.writer import Outcomes, Writer

ATTEMPTS = 3

_TURN_WEIGHT = 512 << 10  # Of the messages that one turn of the loop decodes, so that the ports get theirs.
_BUSY_TICK, _IDLE_TICK = 0.005, 0.5  # Seconds between looks at the producer, which cannot wake the loop.
_SHORTEST_BACKOFF, _LONGEST_BACKOFF = 0.001, 1.0
_WORTH_A_WARNING = 1.0  # Seconds of a stall.
_MAY_PASS = (Code.INTERNAL, Code.UNKNOWN, Code.CANCELLED)
_OFFSET = attrgetter("offset")


class Pipeline:
    """Owns the messages of one connection once they have been fetched. Only the loop may call it."""

    def __init__(
        self,
        parser: Parser,
        catalog: Catalog,
        writer: Writer,
        settings: KafkaSettings,
        clients: Clients,
        outcomes: Outcomes,
        progressed: Callable[[], None],
    ) -> None:
        """`progressed` is called when answers may have been acknowledged."""
        self._gateway = parser.gateway
        self._parser = parser
        self._writer = writer
        self._clients = clients
        self._outcomes = outcomes
        self._progressed = progressed
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        self._catalog = catalog
        self._partitions: deque[Partition] = deque()
        """They take turns at being first."""
        self._inflight: defaultdict[str, Inflight] = defaultdict(partial(Inflight, settings.kafka_max_inflight))
        """By the model's name. An idle one is dropped, since a message may name anything."""
        self._most_running = 4 * settings.kafka_max_inflight
        """For one partition. Its answers wait behind a slow message, and they may be large."""
        self._watchdog = Watchdog(settings.kafka_timeout_secs or math.inf)
        self._watched_at = 0.0
        self._stopping = False
        self._pump_is_due = False
        self._ticked = Signal()
        self._ticks_quickly = False
        self._timer = self._loop.call_later(_IDLE_TICK, self._tick)

    # Partitions come and go.

    def add(self, fetched: Mapping[Partition, Fetched]) -> None:
        for partition, messages in fetched.items():
            if partition.closing or self._stopping:
                continue
            if partition.position < 0:
                partition.position = messages.messages[0][0].offset()  # type: ignore[assignment]
                self._partitions.append(partition)
            partition.waiting.append(messages)
        self._schedule()

    def stop(self) -> None:
        """Start nothing more."""
        self._stopping = True

    def release(self, partitions: Collection[Partition], timeout: float, then: Callable[[], None]) -> None:
        """Give partitions up, once the answers that are under way are acknowledged or the time is over."""
        for partition in partitions:
            partition.closing = True
        self._tasks.spawn(self._settle(partitions, timeout)).add_done_callback(lambda _: then())

    async def _settle(self, partitions: Collection[Partition], timeout: float) -> None:
        def settled() -> bool:
            return not any(each.busy or each.sent or (each.running and each.running[0].record) for each in partitions)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._ticked.wait_until(settled)
        self._abandon(partitions)

    def close(self) -> None:
        """Give everything up at once. The producer is not used after this."""
        self._stopping = True
        self._abandon(list(self._partitions))
        self._tasks.cancel()
        self._timer.cancel()

    def _abandon(self, partitions: Collection[Partition]) -> None:
        for partition in partitions:
            partition.closing = partition.closed = True
            for job in partition.running:
                if job.request is not None:
                    self._gateway.cancel(job.request)
                if job.is_busy:
                    # A model may never end a cancelled request, and that must not hold back the other partitions.
                    self._leave(job)
            for jobs in (partition.waiting, partition.running, partition.sent, partition.retries):
                jobs.clear()
        self._partitions = deque(each for each in self._partitions if not each.closed)
        self._schedule()

    # The two things that move messages: the pump, once a turn that brought anything, and the tick.

    def _schedule(self) -> None:
        if not self._pump_is_due:
            self._pump_is_due = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._pump_is_due = False
        partitions = self._partitions
        for partition in partitions:
            if partition.running:
                self._writer.flush(partition)
        if partitions and not self._ticks_quickly:
            self._timer.cancel()
            self._timer, self._ticks_quickly = self._loop.call_later(_BUSY_TICK, self._tick), True
        if self._stopping or self._writer.full:
            return
        for model in [model for model, inflight in self._inflight.items() if inflight.isolated]:
            self._run_suspect(model)
        partitions.rotate(-1)
        allowance = _TURN_WEIGHT
        for partition in partitions:
            if partition.retries and not partition.closing:
                self._retry(partition)
            if partition.waiting and not partition.closing:
                allowance = self._start_waiting(partition, allowance)
        if allowance <= 0:
            self._schedule()

    def _tick(self) -> None:
        was_full = self._writer.full
        self._writer.poll()
        is_blocked = was_full
        for partition in self._partitions:
            partition.advance()
            is_blocked |= bool(partition.retries or (partition.running and partition.running[0].record))
        self._ticks_quickly = is_blocked or self._writer.waiting
        self._timer = self._loop.call_later(_BUSY_TICK if self._ticks_quickly else _IDLE_TICK, self._tick)
        now = time.monotonic()
        for model, inflight in list(self._inflight.items()):
            inflight.recover_limit(now)
            if inflight.is_idle:
                del self._inflight[model]
        if is_blocked:
            self._schedule()
        self._cancel_overdue(now)
        self._progressed()
        self._ticked.notify()

    def _cancel_overdue(self, now: float) -> None:
        """Each then fails, and so is tried again alone. The server replaces a worker that nobody waits for."""
        if now - self._watched_at < _IDLE_TICK:
            return
        self._watched_at = now
        requests = (job.request for each in self._partitions for job in each.running if job.request is not None)
        for request in self._watchdog.overdue(requests, now):
            self._clients.warn("timeout", "model '%s' has answered nothing within --kafka-timeout-secs", request.model)
            self._gateway.cancel(request)

    # From a message to a request.

    def _start_waiting(self, partition: Partition, allowance: int) -> int:
        """Start messages while there is room, and return what is left of the turn's allowance."""
        waiting, running, parse = partition.waiting, partition.running, self._parser.parse
        while waiting and len(running) < self._most_running and allowance > 0:
            if partition.retries or partition.decoding:
                break
            messages, fetched_at = waiting[0]
            message, weight = messages.popleft()
            if not messages:
                waiting.popleft()
            allowance -= weight
            running.append(job := Job(partition, message, weight, fetched_at))
            try:
                job.read_headers()
                job.inference = parse(message.key(), message.value(), job.headers, job.origin)
            except Exception as error:
                self._bury(job, _error_of(error))
                continue
            job.model = job.inference.model
            if self._inflight[job.model].has_room():
                self._attempt(job)
            else:
                partition.retries.append(job)
        return allowance

    def _retry(self, partition: Partition) -> None:
        if partition.retry_at > time.monotonic():
            return
        while partition.retries and not partition.decoding:
            job = partition.retries[0]
            if not self._inflight[job.model].has_room():
                return
            if not job.sequence and job.parked_behind in partition.sequences:
                return
            del partition.retries[0]
            if job.failures:
                self._isolate(job)  # It was refused when it should have run alone.
                return
            self._attempt(job)
            if partition.retries and partition.retries[0] is job:
                return  # It has been refused at once, as the others would be.

    def _isolate(self, job: Job) -> None:
        inflight = self._inflight[job.model]
        inflight.suspects.append(job)
        inflight.isolated = True
        self._schedule()

    def _run_suspect(self, model: str) -> None:
        """Once the model holds no other message, try the next of those that have failed."""
        inflight = self._inflight[model]
        while inflight.suspects and not inflight.busy:
            inflight.runs_suspect = False
            if self._shares_steps_with_a_suspect(model):
                return
            if not (job := inflight.suspects.popleft()).partition.closing:
                inflight.runs_suspect = True
                self._attempt(job)
        if not inflight.busy:
            inflight.runs_suspect = inflight.isolated = False

    def _shares_steps_with_a_suspect(self, model: str) -> bool:
        """A message for an ensemble, and one for its step, could each be the cause of the other's failure."""
        others = [name for name, inflight in self._inflight.items() if inflight.runs_suspect and inflight.busy]
        return any(self._catalog.models_behind(model) & self._catalog.models_behind(name) for name in others)

    def _enter(self, job: Job) -> None:
        """Count a message that goes into the engine or a thread."""
        job.is_busy = True
        job.partition.busy += 1
        self._inflight[job.model].busy += 1

    def _leave(self, job: Job) -> None:
        job.is_busy = False
        job.partition.busy -= 1
        self._inflight[job.model].busy -= 1

    def _attempt(self, job: Job) -> None:
        assert job.inference is not None
        self._enter(job)
        try:
            request = job.inference.request()
        except Exception as error:
            self._answered(job, Response(error=_error_of(error)))
            return
        if request is None:
            job.partition.decoding = True
            self._tasks.spawn(self._attempt_slowly(job))
        else:
            self._submit(job, request)

    async def _attempt_slowly(self, job: Job) -> None:
        assert job.inference is not None
        try:
            request = await job.inference.request_slowly()
        except Exception as error:
            self._answered(job, Response(error=_error_of(error)))
        else:
            if not job.partition.closed:
                self._submit(job, request)
        job.partition.decoding = False
        self._schedule()

    def _submit(self, job: Job, request: Request) -> None:
        assert job.inference is not None
        if request.sequence_id and not job.sequence and not self._take_sequence(job, request.sequence_id):
            return
        if trace := job.inference.fields.get("traceparent"):
            request.trace = trace.decode("latin-1")
        job.request = request
        try:
            self._gateway.submit(request, partial(self._answered, job))
        except Exception as error:
            self._answered(job, Response(error=explained(error)))

    def _take_sequence(self, job: Job, sequence: int | str) -> bool:
        """Returns False, and has the job wait, if an earlier step of its sequence has not ended."""
        partition = job.partition
        if sequence in partition.sequences:
            job.parked_behind = sequence
            self._leave(job)
            bisect.insort(partition.retries, job, key=_OFFSET)
            return False
        job.sequence = sequence
        partition.sequences.add(sequence)
        return True

    # From a response to a record.

    def _answered(self, job: Job, response: Response) -> None:
        partition, inference = job.partition, job.inference
        job.request = None
        if partition.closed:
            return
        assert inference is not None
        self._leave(job)
        if not self._pump_is_due:
            self._schedule()
        if response.error is not None:
            self._failed(job, response, response.error)
            return
        if partition.stalled_since and job.was_refused:
            partition.stalled_since = 0.0
        try:
            work = inference.keep(response)
            if work == 0:
                self._finish(job, inference.answer())
            elif work is None:
                self._attempt(job)
            else:
                self._enter(job)
                encoding = offload(work, inference.answer, owner=inference.model)
                encoding.add_done_callback(partial(self._encoded, job))
        except Exception as error:
            self._bury(job, _error_of(error))

    def _encoded(self, job: Job, done: asyncio.Future[Record]) -> None:
        error = done.exception()
        if job.partition.closed:
            return
        self._leave(job)
        self._schedule()
        if error is None:
            self._finish(job, done.result())
        else:
            self._bury(job, _error_of(error))

    def _finish(self, job: Job, record: Record) -> None:
        assert job.inference is not None
        headers = record[2]
        headers.append(("despina-origin", job.origin))
        if trace := job.inference.fields.get("traceparent"):
            headers.append(("traceparent", trace))
        job.record, job.inference = record, None
        if job.sequence:
            job.partition.sequences.discard(job.sequence)

    def _bury(self, job: Job, error: Error) -> None:
        self._writer.bury(job, error)
        job.inference = None
        job.partition.sequences.discard(job.sequence)
        if job.was_refused:
            job.partition.stalled_since = 0.0
        self._schedule()

    def _failed(self, job: Job, response: Response, error: Error) -> None:
        inference, code = job.inference, error.code
        assert inference is not None
        # A response that names its model comes from that model, which has therefore been found.
        not_loaded = code is Code.NOT_FOUND and not response.model
        if inference.adapt(response):
            bisect.insort(job.partition.retries, job, key=_OFFSET)
        elif code is Code.UNAVAILABLE or (
            not_loaded and self._catalog.may_come(inference.model, inference.version, job.fetched_at)
        ):
            self._stall(job, error)
        elif code in _MAY_PASS and not job.sequence and job.failures + 1 < ATTEMPTS:
            # A step of a sequence is never repeated, since the model's state may have changed or gone.
            job.failures += 1
            self._outcomes.retries += 1
            self._isolate(job)
        else:
            self._bury(job, error)

    def _stall(self, job: Job, error: Error) -> None:
        """The wait grows with the stall's age: a full queue costs a moment, and a long load one attempt a second."""
        partition, now = job.partition, time.monotonic()
        partition.stalled_since = partition.stalled_since or now
        age = now - partition.stalled_since
        partition.retry_at = now + min(_SHORTEST_BACKOFF + age / 2, _LONGEST_BACKOFF)
        job.was_refused = True
        bisect.insort(partition.retries, job, key=_OFFSET)
        self._outcomes.retries += 1
        if self._is_working_on_others(job):
            self._inflight[job.model].lower_limit(now)
        if age > _WORTH_A_WARNING:
            self._clients.warn("stall", "Kafka message %s holds up its partition: %s", job.origin, error.message)

    def _is_working_on_others(self, job: Job) -> bool:
        """Whether the job's model holds other messages, so that its refusal means an overload."""
        requests = (other.request for partition in self._partitions for other in partition.running)
        return any(request is not None and request.model == job.model for request in requests)


def _error_of(exception: BaseException) -> Error:
    return InvalidArgument(TOO_DEEP) if isinstance(exception, RecursionError) else explained(exception)
