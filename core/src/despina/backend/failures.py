"""What becomes of a batch that fails: whose fault it was, what each client is told, and how much is logged."""

import collections
import logging
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from despina.backend.context import Context
from despina.backend.model import Request
from despina.base.errors import Error
from despina.base.records import Response

_PROBES = 8  # Requests that are tried alone, and all fail, before a model is taken to fail on any input.
_PROBE_EVERY = 4  # After that, one request is tried in each so many batches.
_FORGET_AFTER = 10.0  # Seconds with no failed batch, after which it gets all its probes again.
_MOST_FAILED_PARTS = 128  # For one batch. That is enough to tell any 64 requests apart.

_LOG_PERIOD = 60.0  # Seconds.
_LINES_PER_PERIOD = 20  # For one kind of exception from one place.
_KINDS_PER_PERIOD = 20


class BatchError(Error):
    """A failure whose message holds no request's values, so that every client of a batch may see it."""


def is_shared(context: Context, requests: Sequence[Request]) -> bool:
    """Whether a batch has more than one caller's request, so that an error could show one the values of another."""
    return len(_from_callers(context, requests)) > 1


def _from_callers(context: Context, requests: Sequence[Request]) -> list[int]:
    """Their indices. In a sequence model's batch, a row with no sequence only holds the place of an empty slot."""
    has_slots = "sequence_batching" in context.config
    return [index for index, request in enumerate(requests) if request.sequence_id or not has_slots]


def withhold(context: Context, exception: BaseException) -> BatchError:
    """Log what a shared batch raised, and return what its clients are told."""
    context.logger.error("a batch failed as a whole", exc_info=exception)
    return BatchError(
        f"model '{context.name}' failed on a batch that this request shared with others; the server's log has the "
        "details"
    )


class BatchSplitter:
    """Runs parts of a failed batch again, so that a bad request fails alone. One instance owns it.

    It first runs single requests, spread over the batch, until one succeeds. The model then evidently works, and the
    rest are halved until those at fault stand alone. A model that fails on all of them costs about one run a batch.
    """

    def __init__(self, context: Context, explain: Callable[[BaseException], Error]) -> None:
        """`explain` logs an exception that one request has caused by itself, and returns that request's error."""
        self._context = context
        self._explain = explain
        config = context.config
        # State that the server keeps changes only with a response. A model's own may have changed already.
        self._may_run_again = "sequence_batching" not in config or bool(config["sequence_batching"].get("state"))
        self.failed_probes = 0
        """In a row. The owner sets it to 0 whenever a batch succeeds."""
        self._batches = 0
        self._failed_at = 0.0

    def answer(
        self, requests: Sequence[Request], exception: BaseException, run: Callable[[Sequence[Any]], Sequence[Response]]
    ) -> list[Response]:
        """A response for each request of a batch that has raised `exception`. `run` executes a part, or raises."""
        answers: dict[int, Response] = {}

        def attempt(part: Sequence[int]) -> bool:
            try:
                answers.update(zip(part, run([requests[index] for index in part]), strict=True))
            except BaseException as raised:
                if len(part) == 1:
                    answers[part[0]] = Response(error=self._explain(raised))
                return False
            return True

        indices = _from_callers(self._context, requests)
        if len(requests) > 1 and indices and self._may_run_again and self._probe(indices, attempt):
            _bisect([index for index in indices if index not in answers], attempt)
        self._failed_at = time.monotonic()
        if answers and len(answers) == len(indices):
            error = Error("an empty slot has no result")
        else:
            error = withhold(self._context, exception) if len(indices) > 1 else self._explain(exception)
        return [answers.get(index) or Response(error=error) for index in range(len(requests))]

    def _probe(self, indices: list[int], attempt: Callable[[Sequence[int]], bool]) -> bool:
        """Whether the model works for some request of the batch."""
        if time.monotonic() - self._failed_at > _FORGET_AFTER:
            self.failed_probes = 0
        self._batches += 1
        size = len(indices)
        if self.failed_probes < _PROBES:
            count = min(_PROBES - self.failed_probes, size)
            chosen = [indices[number * size // count] for number in range(count)]
        else:
            turn, wait = divmod(self._batches, _PROBE_EVERY)
            chosen = [] if wait else [indices[turn % size]]
        for index in chosen:
            if attempt([index]):
                self.failed_probes = 0
                return True
            self.failed_probes += 1
        return False


def _bisect(indices: list[int], attempt: Callable[[Sequence[int]], bool]) -> None:
    """Large parts go first, so that a budget which runs out has served as many requests as it can."""
    parts, failures = collections.deque(_halves(indices)), 0
    while parts and failures < _MOST_FAILED_PARTS:
        if not attempt(part := parts.popleft()):
            failures += 1
            if len(part) > 1:
                parts += _halves(part)


def _halves(indices: list[int]) -> list[list[int]]:
    half = len(indices) // 2
    return [part for part in (indices[:half], indices[half:]) if part]


class TracebackLimiter(logging.Filter):
    """Keeps a model that fails again and again from flooding the log.

    Within a minute, an exception of one type from one place has its traceback once, then one line each for a while,
    and after that is only counted.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._seen: collections.Counter[Hashable] = collections.Counter()
        self._since = time.monotonic()
        self._left_out = 0

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.exc_info or (exception := record.exc_info[1]) is None:
            return True
        places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(exception.__traceback__)]
        # Only the innermost frames, since a part of a batch reaches the same place by another way.
        kind: Hashable = (type(exception).__name__, *places[-2:])
        with self._lock:
            if (now := time.monotonic()) - self._since > _LOG_PERIOD:
                self._seen.clear()
                self._since = now
            if kind not in self._seen and len(self._seen) >= _KINDS_PER_PERIOD:
                kind = "any other"
            count = self._seen[kind] = self._seen[kind] + 1
            if count > _LINES_PER_PERIOD:
                self._left_out += 1
                return False
            left_out, self._left_out = self._left_out, 0
        message = record.getMessage()
        if count > 1:
            message += f" again: {type(exception).__name__}: {str(exception)[:500]}"
            record.exc_info = None
        if count == _LINES_PER_PERIOD:
            message += " (more like it are left out for up to a minute)"
        if left_out:
            message += f" ({left_out} earlier failures were left out)"
        record.msg, record.args = message, None
        return True


def limit_tracebacks(logger: logging.Logger) -> None:
    if not any(isinstance(each, TracebackLimiter) for each in logger.filters):
        logger.addFilter(TracebackLimiter())
