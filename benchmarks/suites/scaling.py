"""What a request costs each scheduler, from 100 to 10,000 queued requests or open sequences."""

import collections
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from benchmarks.method import BenchmarkError, Options, alternate, ratios
from benchmarks.report import Figure, Table
from despina.base.records import Request, Response
from despina.builtin.latency_target.policy import LatencyTarget
from despina.builtin.padding.lengths import LengthGrouper
from despina.builtin.sequences.batcher import SequenceBatcher
from despina.config import normalise
from despina.scheduling.dynamic import BatchPolicy, DynamicBatcher, Fifo
from despina.scheduling.scheduler import Scheduler

DEPTHS = (100, 1000, 10_000)
MAX_ROWS = 32
FLAT = 1.5
_HOUR_US = 3600 * 10**6
_STEPS = 4  # In each sequence.
_INPUTS = {"x": np.zeros((1, 16), np.float32)}


class Case(NamedTuple):
    scheduler: Callable[[], Scheduler]
    stateful: bool = False


def _config(**scheduler: Mapping[str, Any]) -> dict[str, Any]:
    return normalise({"name": "scaling", "max_batch_size": MAX_ROWS, **scheduler})


def _sequences(**strategy: Mapping[str, Any]) -> Case:
    config = _config(sequence_batching={"max_sequence_idle_microseconds": _HOUR_US, **strategy})
    return Case(lambda: SequenceBatcher(config, 1), stateful=True)


def _with_policy(policy: Callable[[DynamicBatcher], BatchPolicy]) -> Case:
    def scheduler() -> Scheduler:
        batcher = DynamicBatcher(_PLAIN)
        batcher.add_policy(policy(batcher))
        return batcher

    return Case(scheduler)


_PLAIN = _config(dynamic_batching={})
_LEVELS = _config(
    dynamic_batching={
        "priority_levels": 3,
        "default_priority_level": 3,
        "default_queue_policy": {"default_timeout_microseconds": _HOUR_US},
    }
)
CASES = {
    "No batching": Case(Fifo),
    "Dynamic batching": Case(lambda: DynamicBatcher(_PLAIN)),
    "Priorities and timeouts": Case(lambda: DynamicBatcher(_LEVELS)),
    "Grouping by length": _with_policy(lambda batcher: LengthGrouper(batcher.queue, _HOUR_US * 1000)),
    "A latency target": _with_policy(lambda batcher: LatencyTarget(batcher, _PLAIN, _HOUR_US * 1000, 1)),
    "Sequences, direct, most in the backlog": _sequences(direct={}),
    "Sequences, oldest, all in slots": _sequences(oldest={"max_candidate_sequences": max(DEPTHS)}),
}


def _client(numbers: Iterator[int], stateful: bool) -> Iterator[Request]:
    """One caller's requests, of which one at a time is outstanding."""
    for number in numbers:
        for step in range(_STEPS if stateful else 1):
            request = Request("scaling", "1", _INPUTS)
            request.priority, request.length = number % 4, 8 + number * 7 % 24
            if stateful:
                request.sequence_id = number
                request.sequence_start, request.sequence_end = step == 0, step == _STEPS - 1
            yield request


def microseconds(case: Case, depth: int, seconds: float) -> float:
    """Processor time for each request, with `depth` of them always outstanding."""
    scheduler, numbers, response = case.scheduler(), itertools.count(1), Response()
    free = collections.deque(_client(numbers, case.stateful) for _ in range(depth))
    senders: dict[Request, Iterator[Request]] = {}

    def turn() -> int:
        now = time.monotonic_ns()
        while free:
            request = next(client := free.popleft())
            senders[request], request.arrived = client, now
            scheduler.append(request, now)
        scheduler.expire(now)
        batch = scheduler.next_batch(0, now)
        scheduler.wake_at()
        for request in batch:
            scheduler.responded(request, response, now)
        scheduler.batch_finished(0, batch, now + 1000)
        free.extend(senders.pop(request) for request in batch if request in senders)
        if not free or scheduler.dropped:
            raise BenchmarkError(f"{type(scheduler).__name__} lost a request")
        return len(free)

    turn()
    done, started = 0, time.thread_time()
    while time.thread_time() - started < seconds:
        done += sum(turn() for _ in range(50))
    return (time.thread_time() - started) / done * 1e6


def run(options: Options) -> Table:
    def figure(label: str, case: Case) -> Figure:
        costs = alternate(DEPTHS, lambda depth: microseconds(case, depth, options.seconds / 10), options.rounds)
        details = {f"µs at {depth:,}": statistics.median(costs[depth]) for depth in DEPTHS}
        return Figure(label, ratios(costs[DEPTHS[-1]], costs[DEPTHS[0]]), "x", at_most=FLAT, details=details)

    return Table(
        f"Processor time to make, queue, batch and release one request, at {DEPTHS[-1]:,} outstanding requests against "
        f"{DEPTHS[0]}. Each scheduler runs alone, with no server or model, in batches of up to {MAX_ROWS}.",
        list(itertools.starmap(figure, CASES.items())),
    )
