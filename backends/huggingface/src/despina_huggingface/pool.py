"""The threads that run one version's batches on one device, for all of its instances there."""

import concurrent.futures
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from despina.backend import Cancelled, Error, InvalidArgument, Request
from despina_huggingface.batching import BatchLimits, Item, Job, LengthQueue
from despina_huggingface.tasks.base import UNFINISHED, Task, Work, in_row, text_bytes

_QUICK_BYTES = 65536
"""A request with more text is tokenized on a thread of its own, so that others are not kept waiting."""

Observer = Callable[[list[Item], float], None]
"""Hears of each batch, and of the seconds that it took."""


@dataclass(slots=True, eq=False)
class _Open:
    """A request that has not been answered."""

    request: Request
    work: Work
    missing: int
    """How many of its items have no result yet."""
    observe: Observer
    ended: bool = False


class BatchPool:
    """Instances `submit` requests and move on. Each is answered, from one of the threads, when its last row is done."""

    def __init__(self, task: Task, limits: BatchLimits, threads: int, logger: logging.Logger) -> None:
        self.task = task
        self._limits = limits
        self._thread_count = threads
        self._logger = logger
        self._queue = LengthQueue()
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._has_room = threading.Condition(self._lock)
        self._busy = self._tokenizing = self._instances = 0
        self._threads: list[threading.Thread] = []
        self._lifecycle = threading.Lock()

    def open(self) -> None:
        """Each instance calls this first, and `close` last."""
        with self._lifecycle:
            self._instances += 1
            if self._instances == 1:
                self._tokenizer = concurrent.futures.ThreadPoolExecutor(1, "huggingface tokenizer")
                self._threads = [
                    threading.Thread(target=self._serve, name="huggingface batches", daemon=True)
                    for _ in range(self._thread_count)
                ]
                for thread in self._threads:
                    thread.start()

    def close(self) -> None:
        with self._lifecycle:
            if self._instances == 1:
                self._tokenizer.shutdown()
            with self._lock:
                self._instances -= 1
                self._has_work.notify_all()
            if not self._instances:
                for thread in self._threads:
                    thread.join()

    def submit(self, requests: Sequence[Request], observe: Observer) -> None:
        ready = []
        for request in requests:
            if self.task.reads_text and text_bytes(request.inputs) > _QUICK_BYTES:
                with self._lock:
                    self._tokenizing += 1
                self._tokenizer.submit(self._submit_large, request, observe)
            elif opened := self._split(request, observe):
                ready.append(opened)
        self._append(ready)

    def wait_for_room(self, requests: int) -> None:
        """Return once no more than this many have rows that wait. Until then, others stay in the server's queue."""
        with self._lock:
            self._has_room.wait_for(lambda: len(self._queue.jobs) + self._tokenizing <= requests)

    def _submit_large(self, request: Request, observe: Observer) -> None:
        opened = self._split(request, observe)
        self._append([opened] if opened else [])
        with self._lock:
            self._tokenizing -= 1
            self._has_room.notify_all()

    def _split(self, request: Request, observe: Observer) -> _Open | None:
        try:
            if request.cancelled:
                raise Cancelled("the request was cancelled")
            work = self.task.split(request.inputs, request.parameters)
        except Exception as error:
            self._fail(request, error)
            return None
        return _Open(request, work, len(work.items), observe)

    def _append(self, requests: list[_Open]) -> None:
        with self._lock:
            for opened in requests:
                self._queue.append(opened, opened.work.items)
            self._has_work.notify(sum(opened.missing for opened in requests))

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            self._has_work.wait_for(lambda: self._queue.jobs or not self._instances)
            if not self._queue.jobs:
                return False
            # What would fit in one batch is still shared among the idle threads.
            share = -(-self._queue.tokens // (self._thread_count - self._busy))
            limits = self._limits
            if self._busy + 1 < self._thread_count and share < limits.tokens:
                limits = replace(limits, tokens=share)
            batch = self._queue.next_batch(limits)
            self._busy += 1
            self._has_room.notify_all()
        self._run(batch)
        with self._lock:
            self._busy -= 1
        return True

    def _run(self, batch: list[Item]) -> None:
        for item in batch:
            if item.job.owner.request.cancelled:
                self._abandon(item.job, Cancelled("the request was cancelled"))
        batch = [item for item in batch if not item.job.owner.ended]
        if not batch:
            return
        started = time.perf_counter()
        try:
            results = self.task.run(batch)
        except Exception as error:
            if len(batch) == 1:
                job = batch[0].job
                is_input = isinstance(error, InvalidArgument)
                self._abandon(job, in_row(error, batch[0].row, job.owner.work.rows) if is_input else error)
                return
        else:
            batch[0].job.owner.observe(batch, time.perf_counter() - started)
            self._deliver(batch, results)
            return
        # One row's fault must not fail its neighbours.
        for item in batch:
            self._run([item])

    def _deliver(self, batch: list[Item], results: list[object]) -> None:
        complete = []
        with self._lock:
            for item, result in zip(batch, results, strict=True):
                opened = item.job.owner
                if result is UNFINISHED:
                    if not opened.ended:
                        self._queue.put_back(item)
                        self._has_work.notify()
                    continue
                item.result = result
                opened.missing -= 1
                if not opened.missing and not opened.ended:
                    opened.ended = True
                    complete.append(item.job)
        for job in complete:
            request = job.owner.request
            try:
                request.send(job.owner.work.finish())
            except Exception as error:
                self._fail(request, error)
            # Items and their job refer to each other, which would keep a request's tensors until the next collection.
            job.owner.work.items.clear()

    def _abandon(self, job: Job, error: Exception) -> None:
        with self._lock:
            if job.owner.ended:
                return
            job.owner.ended = True
            self._queue.drop(job)
            self._has_room.notify_all()
        job.owner.work.items.clear()
        self._fail(job.owner.request, error)

    def _fail(self, request: Request, error: Exception) -> None:
        if not isinstance(error, Error):
            self._logger.error("the model failed", exc_info=error)
        request.fail(error)
